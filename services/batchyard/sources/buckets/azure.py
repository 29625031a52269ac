"""Connects to Azure Blob Storage. obstore reads most of the AZURE_* variables and finds the credentials."""

import os
from typing import Any

from obstore.store import AzureStore

from batchyard.errors import LoadError
from batchyard.sources.buckets.obstore_client import StoreFailure, client_options, retry_config
from batchyard.sources.buckets.obstore_source import ObstoreSource

_CLI_VARIABLES = {"account_name": "AZURE_STORAGE_ACCOUNT", "account_key": "AZURE_STORAGE_KEY"}
_CONNECTION_FIELDS = {
    "account_name": "AccountName",
    "account_key": "AccountKey",
    "sas_key": "SharedAccessSignature",
    "endpoint": "BlobEndpoint",
}


class AzureSource(ObstoreSource):
    endpoint_variable = "AZURE_STORAGE_ACCOUNT_NAME"

    def _connect(self) -> AzureStore:
        settings = _cli_settings()
        if not (settings.get("account_name") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")):
            raise LoadError(f"az://{self._bucket} is in no known account: set AZURE_STORAGE_ACCOUNT_NAME")
        return AzureStore(
            self._bucket, config=settings, client_options=client_options(), retry_config=retry_config()
        )

    def _advice(self, failure: StoreFailure) -> str:
        if failure.is_about_token:
            return (
                "Azure gave no access token: set AZURE_STORAGE_ACCOUNT_KEY or use a workload identity."
                " For a public container, set AZURE_SKIP_SIGNATURE=true"
            )
        if failure.status == 404:
            return "there is no such container: check its name and AZURE_STORAGE_ACCOUNT_NAME"
        return "the request was refused: check the AZURE_* variables, and that they may list and read blobs"


def _cli_settings() -> Any:
    """Return obstore's settings for the variables that the Azure CLI reads and obstore does not."""
    settings = {key: os.environ.get(variable) for key, variable in _CLI_VARIABLES.items()}
    pairs = (each.partition("=") for each in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    fields = {name.strip(): value.strip() for name, _, value in pairs}
    if "AccountName" in fields and "EndpointSuffix" in fields:
        fields.setdefault("BlobEndpoint", f"https://{fields['AccountName']}.blob.{fields['EndpointSuffix']}")
    elif "BlobEndpoint" in fields:  # A string with a signature names no account, but obstore wants one.
        fields.setdefault("AccountName", fields["BlobEndpoint"].partition("://")[2].partition(".")[0])
    settings |= {key: fields[field] for key, field in _CONNECTION_FIELDS.items() if field in fields}
    if endpoint := settings.get("endpoint"):
        settings["endpoint"] = endpoint.rstrip("/")  # The portal writes a slash, which obstore would double.
    return {key: value for key, value in settings.items() if value}
