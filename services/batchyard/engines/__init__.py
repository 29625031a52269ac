"""Runs the networks of built-in models on torch or ONNX Runtime.

This package knows nothing about tasks: a `Recipe` names the module that builds the networks. Start reading at
`selection.py`, which chooses a model's engine.
"""
