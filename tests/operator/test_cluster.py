"""The real client library, down to the HTTP request that it would send."""

import io
import json
from unittest.mock import Mock

import pytest
import urllib3
from kubernetes import client

from batchyard.messages import Stage
from batchyard_operator import manifests
from batchyard_operator.cluster import Cluster, ClusterError, Refused
from batchyard_operator.objects import Deployment
from tests.operator.standins import MemoryCluster, make_resource, make_settings

SETTINGS, RESOURCE = make_settings(), make_resource()
MANIFEST = manifests.deployment(RESOURCE, RESOURCE.parse(SETTINGS.pool_defaults), Stage.INFER, 1, SETTINGS)
STORED = MANIFEST | {"metadata": MANIFEST["metadata"] | {"uid": "u", "generation": 4}}
DEPLOYMENT = Deployment("minilm-infer", "u", 4, 1, "minilm")
DEPLOYMENTS = "/apis/apps/v1/namespaces/team/deployments"
MODELS = "/apis/batchyard.dev/v1alpha1/namespaces/team/inferencemodels"
APPLY = "?fieldManager=batchyard-operator&force=true"


def answering(body, status=200):
    """A cluster whose every call gets this answer, and the mock that records the requests."""
    api = client.ApiClient(client.Configuration(host="https://cluster.invalid"))
    response = urllib3.HTTPResponse(
        io.BytesIO(json.dumps(body).encode()), status=status, preload_content=False
    )
    request = api.rest_client.pool_manager.request = Mock(return_value=response)
    return Cluster(api, "team"), request


def sent(request):
    (method, url), options = request.call_args
    assert options["timeout"].total
    return method, url.removeprefix("https://cluster.invalid"), json.loads(options.get("body") or "null")


def test_a_deployment_is_applied_on_the_server():
    cluster, request = answering(STORED)
    assert cluster.apply(MANIFEST, force=True) == DEPLOYMENT
    assert sent(request) == ("PATCH", f"{DEPLOYMENTS}/minilm-infer{APPLY}", MANIFEST)
    assert request.call_args.kwargs["headers"]["Content-Type"] == "application/apply-patch+yaml"


def test_a_status_is_applied_to_the_subresource():
    cluster, request = answering({})
    cluster.write_status(RESOURCE, {"task": "x"})
    method, path, body = sent(request)
    assert (method, path) == ("PATCH", f"{MODELS}/minilm/status{APPLY}")
    assert (body["metadata"], body["status"]) == ({"name": "minilm", "uid": "uid-1"}, {"task": "x"})
    assert request.call_args.kwargs["headers"]["Content-Type"] == "application/apply-patch+yaml"


def test_only_the_deployment_that_was_seen_is_deleted():
    cluster, request = answering({})
    cluster.delete(DEPLOYMENT)
    assert sent(request) == ("DELETE", f"{DEPLOYMENTS}/minilm-infer", {"preconditions": {"uid": "u"}})


def test_listings_stay_in_the_namespace():
    cluster, request = answering({"items": [STORED]})
    assert cluster.deployments() == [DEPLOYMENT]
    assert sent(request) == ("GET", DEPLOYMENTS, None)

    memory = MemoryCluster()
    memory.declare("minilm")
    cluster, request = answering({"items": list(memory.models.values())})
    assert cluster.resources() == memory.resources()
    assert sent(request) == ("GET", MODELS, None)


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (422, "must be less than or equal to cpu limit", Refused),
        (403, "exceeded quota", Refused),
        (500, "failed to create typed patch object: field not declared in schema", Refused),
        (500, "etcdserver: request timed out", ClusterError),
        (409, "Apply failed with 1 conflict", ClusterError),
    ],
)
def test_a_refusal_is_told_from_a_passing_failure(status, message, kind):
    cluster, _ = answering({"message": message}, status)
    with pytest.raises(ClusterError, match=f"^{message}$") as caught:
        cluster.apply(MANIFEST, force=False)
    assert caught.type is kind


def test_a_lost_connection_is_a_cluster_error():
    cluster, request = answering({})
    request.side_effect = urllib3.exceptions.ProtocolError("reset")
    with pytest.raises(ClusterError, match="cannot be reached"):
        cluster.resources()
