"""Downloads `s3://`, `gs://` and `az://` sources.

source                 What every bucket has in common: its paths, its version and its downloads.
s3                     S3, through boto3.
obstore_source         Google Cloud Storage and Azure Blob Storage, through obstore.
obstore_client         The timeouts and retries of those two, and the causes of their errors.
gcs, azure             Their credentials, and the advice for a request that they refuse.
"""
