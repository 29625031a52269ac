"""The preprocess and postprocess stages, which are Celery workers that run processors.

`worker.Worker` takes the work, `processor.LoadedProcessor` does it, and `program` runs both under Celery.
"""
