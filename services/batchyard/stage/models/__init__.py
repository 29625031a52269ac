"""Loads and evicts the models of a stage process.

In this package, a "model" is whatever the stage loads for a revision: the weights in the infer stage, and a
processor in a worker. The rest of the stage talks only to `manager.ModelManager`, which decides what is
needed. `cache.ModelCache` does the downloading, loading and evicting, and keeps an `entry.CachedModel` for
each revision. It leaves the tracking of what is wanted to `demand`, loads and closes that never return to
`overruns`, and evictions for a call that ran out of memory to `out_of_memory`. `resolver` turns the source of
a new revision into a fixed version, and `memory` measures RAM and GPU memory.
"""
