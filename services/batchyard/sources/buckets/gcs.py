"""Connects to Google Cloud Storage. obstore reads the GOOGLE_* variables and finds the credentials."""

import os

from obstore.store import GCSStore

from batchyard.errors import LoadError
from batchyard.sources.buckets.obstore_client import StoreFailure, client_options, retry_config
from batchyard.sources.buckets.obstore_source import ObstoreSource

_KEY_FILES = ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH")


class GcsSource(ObstoreSource):
    endpoint_variable = "GOOGLE_BASE_URL"

    def _connect(self) -> GCSStore:
        for name in _KEY_FILES:
            # obstore's error would quote the value, which is often the key itself.
            if (path := os.environ.get(name)) and not os.access(path, os.R_OK):
                raise LoadError(f"{name} is no readable file: JSON goes in GOOGLE_SERVICE_ACCOUNT_KEY")
        return GCSStore(self._bucket, client_options=client_options(), retry_config=retry_config())

    def _advice(self, failure: StoreFailure) -> str:
        if failure.is_about_token:
            return (
                "Google gave no access token: set GOOGLE_APPLICATION_CREDENTIALS or use Workload Identity."
                " For a public bucket, set GOOGLE_SKIP_SIGNATURE=true"
            )
        if failure.status == 404:
            return "there is no such bucket: check its name"
        if failure.status == 403:
            return "access was denied: the credentials need storage.objects.list and storage.objects.get"
        return "the request was refused: check GOOGLE_APPLICATION_CREDENTIALS"
