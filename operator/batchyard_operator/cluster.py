"""Every call to the Kubernetes API, but for kopf's watches."""

import json
from collections.abc import Callable
from typing import Any, Self

import urllib3
from kubernetes import client, config

from batchyard.errors import BatchyardError, SetupError, describe
from batchyard.resources import specs
from batchyard_operator.objects import Deployment, Json, Resource

_TIMEOUT = 10.0
_APPLY = {"field_manager": "batchyard-operator", "_content_type": "application/apply-patch+yaml"}
_MODELS = {"group": specs.GROUP, "version": specs.VERSION, "plural": specs.PLURAL}


class ClusterError(BatchyardError):
    """A call to the API server failed. The same call may well succeed next time."""


class Refused(ClusterError):
    """The API server will not take this object: it is invalid, or a policy or quota forbids it."""


class Cluster:
    """One namespace. Every method raises ClusterError when it fails."""

    def __init__(self, api: client.ApiClient, namespace: str) -> None:
        self._apps = client.AppsV1Api(api)
        self._custom = client.CustomObjectsApi(api)
        self._namespace = namespace

    @classmethod
    def connect(cls, namespace: str) -> Self:
        """With the pod's service account, or else the kubeconfig: the order that kopf tries."""
        configuration = client.Configuration()
        try:
            try:
                config.load_incluster_config(client_configuration=configuration)
            except config.ConfigException:
                config.load_kube_config(client_configuration=configuration)
        except config.ConfigException as error:
            raise SetupError(f"there is no service account, and no kubeconfig: {error}") from None
        configuration.retries = 0  # The loop tries again at its next tick, and logs the error once.
        return cls(client.ApiClient(configuration), namespace)

    def resources(self) -> list[Resource]:
        listing = self._call(self._custom.list_namespaced_custom_object, **_MODELS)
        return [Resource.of(body) for body in listing["items"]]

    def deployments(self) -> list[Deployment]:
        """Those of others too, since they may hold a name that a pool wants."""
        return [Deployment.of(body) for body in self._call(self._apps.list_namespaced_deployment)["items"]]

    def apply(self, manifest: Json, *, force: bool) -> Deployment:
        """Without `force`, a field that someone else has set to another value fails the call."""
        name = manifest["metadata"]["name"]
        patch = self._apps.patch_namespaced_deployment
        return Deployment.of(self._call(patch, name=name, body=manifest, force=force, **_APPLY))

    def delete(self, deployment: Deployment) -> None:
        options = {"preconditions": {"uid": deployment.uid}}
        self._call(self._apps.delete_namespaced_deployment, name=deployment.name, body=options)

    def write_status(self, resource: Resource, status: Json) -> None:
        body = {
            "apiVersion": specs.API_VERSION,
            "kind": specs.KIND,
            # The uid keeps this status off a newer resource of the same name.
            "metadata": {"name": resource.name, "uid": resource.uid},
            "status": status,
        }
        patch = self._custom.patch_namespaced_custom_object_status
        self._call(patch, name=resource.name, body=body, force=True, **_MODELS, **_APPLY)

    def _call(self, method: Callable[..., Any], **arguments: Any) -> Any:
        """Returns plain JSON: the client's own classes are slow, and refuse what they do not know."""
        try:
            response = method(
                namespace=self._namespace, _preload_content=False, _request_timeout=_TIMEOUT, **arguments
            )
            return json.loads(response.data)
        except client.ApiException as error:
            raise _explain(error) from None
        except urllib3.exceptions.HTTPError as error:
            raise ClusterError(f"the API server cannot be reached: {describe(error)}") from None


def _explain(error: client.ApiException) -> ClusterError:
    try:
        message = json.loads(error.body)["message"]
    except (TypeError, ValueError, KeyError):
        message = f"HTTP {error.status} {error.reason}"
    # An unknown field or a wrong type in an applied object is reported as a 500.
    refused = error.status in (400, 403, 422) or "failed to create typed patch object" in message
    return Refused(message) if refused else ClusterError(message)
