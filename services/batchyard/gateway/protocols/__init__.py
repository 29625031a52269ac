"""The HTTP APIs. Each one turns a body into an `InferenceRequest`, and the result into a body.

They know tasks only through `batchyard.tasks.catalog`, so a new task needs no change here.
"""
