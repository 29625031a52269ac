"""The preprocess and postprocess stages, which are Celery workers that run processors.

`worker.Worker` does the work, and `program` runs it under Celery.
"""
