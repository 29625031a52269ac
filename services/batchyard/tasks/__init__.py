"""The built-in tasks, each a `Processor` and a `Model`, and the loading of those or of a user's own.

Only `networks` imports torch at the top. The rest is imported by workers, which must start fast.
"""
