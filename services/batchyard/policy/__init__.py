"""The rules by which many models share a pool.

Everything here is pure: it is given tickets, figures and the time, and never sees a tensor, a clock or Redis.
"""
