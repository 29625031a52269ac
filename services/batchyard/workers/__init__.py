"""The preprocess and postprocess programs: Celery workers that run processors."""
