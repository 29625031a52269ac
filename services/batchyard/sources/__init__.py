"""Turns a model's `source` into a local folder, and keeps the downloads within a size limit.

Start with `fetcher`. `hub`, `s3` and `remote` download from each kind of source, and `file_filter` chooses
the files. `store` manages the folder on disk, with `locks` and the rules in `eviction`. Only `hub` imports
huggingface_hub and only `s3` imports boto3, and each module is imported when it is first needed.
"""
