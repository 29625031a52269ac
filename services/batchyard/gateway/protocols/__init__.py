"""The HTTP APIs. Each one turns a body into an `InferenceRequest`, and the result into a body.

They import no task's code, and a new task needs no change here.
"""
