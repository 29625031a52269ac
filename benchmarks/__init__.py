"""Batchyard against its peers (`speed`), many models in one pool (`pools`), and failures (`faults`).

All three start it with `stack`, ask it with `questions` and `load`, and report with `scenario`.
"""
