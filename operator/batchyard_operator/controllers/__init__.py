"""Keeps each model and each pool in line with its plan. The loop thread owns every object here.

`fleet` holds one controller from `model` for each model, and one from `pool` for each running pool. A pool's
controller decides what its objects should be, and `applier` writes them.
"""
