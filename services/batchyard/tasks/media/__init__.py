"""Reads what a caller sent, in whatever format or wrapping, or says why it cannot be read.

`text`, `pictures` and `audio` are the ways in. Nothing here knows of a checkpoint.
"""
