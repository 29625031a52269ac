"""Brings each model and each pool into line with its plan."""
