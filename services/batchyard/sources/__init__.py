"""Turns a `source` into a folder of files, and keeps what was downloaded within a limit.

`fetching` is the way in. Only `hub` uses huggingface_hub and only `s3` uses boto3, each when first needed.
"""
