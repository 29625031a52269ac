"""Tests `KubeClient` with the real client library, down to the HTTP request that it would send."""

import io
import json
from unittest.mock import Mock

import pytest
import urllib3
from kubernetes import client

from batchyard.messages import Stage
from batchyard_operator.kube.client import (
    ApiConflict,
    ApiNotFound,
    ApiRefused,
    ApiServerError,
    ApiUnreachable,
    KubeClient,
)
from batchyard_operator.kube.objects import Kind
from batchyard_operator.manifests import builders
from tests.operator.fakes import make_resource, make_settings

SETTINGS = make_settings()
TEMPLATE = builders.pod_template(
    "minilm", SETTINGS.pool_defaults, builders.PvcMounts(), Stage.INFER, SETTINGS
)
MANIFEST = builders.deployment(make_resource(), Stage.INFER, TEMPLATE, 1, 0, SETTINGS)
DEPLOYMENTS = "/apis/apps/v1/namespaces/team/deployments"
OURS = "/apis/batchyard.dev/v1alpha1/namespaces/team"
CONFIG_MAPS = "/api/v1/namespaces/team/configmaps"
APPLY = "?fieldManager=batchyard-operator&force=true"


def answering(*bodies, status=200):
    """Return a client whose calls get these responses, and the mock that records the requests."""
    api = client.ApiClient(client.Configuration(host="https://cluster.invalid"))
    responses = [
        urllib3.HTTPResponse(io.BytesIO(json.dumps(body).encode()), status=status, preload_content=False)
        for body in bodies
    ]
    request = api.rest_client.pool_manager.request = Mock(side_effect=responses)
    return KubeClient(api, "team"), request


def sent(request):
    (method, url), options = request.call_args
    assert options["timeout"].total
    return method, url.removeprefix("https://cluster.invalid"), json.loads(options.get("body") or "null")


def test_a_deployment_is_applied_on_the_server():
    kube, request = answering({"stored": 1})
    assert kube.apply(MANIFEST, force=True) == {"stored": 1}
    assert sent(request) == ("PATCH", f"{DEPLOYMENTS}/minilm-infer{APPLY}", MANIFEST)
    assert request.call_args.kwargs["headers"]["Content-Type"] == "application/apply-patch+yaml"


@pytest.mark.parametrize("kind", [Kind.MODEL, Kind.POOL])
def test_a_status_is_applied_to_the_subresource(kind):
    kube, request = answering({})
    kube.write_status(make_resource(kind=kind), {"task": "x"})
    method, path, body = sent(request)
    assert (method, path) == ("PATCH", f"{OURS}/{kind.plural}/minilm/status{APPLY}")
    assert (body["metadata"], body["status"]) == ({"name": "minilm", "uid": "uid-1"}, {"task": "x"})
    assert request.call_args.kwargs["headers"]["Content-Type"] == "application/apply-patch+yaml"


def test_only_the_deployment_that_was_seen_is_deleted():
    kube, request = answering({})
    kube.delete(Kind.DEPLOYMENT, "minilm-infer", "u")
    method, path, options = sent(request)
    assert (method, path, options["preconditions"]) == ("DELETE", f"{DEPLOYMENTS}/minilm-infer", {"uid": "u"})


def test_a_listing_stays_in_the_namespace_and_follows_its_pages():
    kube, request = answering(
        {"metadata": {"continue": "next"}, "items": [1]}, {"metadata": {}, "items": [2]}
    )
    assert list(kube.list(Kind.DEPLOYMENT)) == [1, 2]
    assert sent(request) == ("GET", f"{DEPLOYMENTS}?limit=250&continue=next", None)


def test_config_maps_can_be_listed_without_their_data():
    kube, request = answering({"metadata": {}, "items": None})
    assert list(kube.list(Kind.CONFIG_MAP, metadata_only=True)) == []
    assert "as=PartialObjectMetadataList" in request.call_args.kwargs["headers"]["Accept"]


def test_an_object_that_is_not_there_is_none():
    kube, request = answering({"message": "not found"}, status=404)
    assert kube.get(Kind.CONFIG_MAP, "code") is None
    assert sent(request) == ("GET", f"{CONFIG_MAPS}/code", None)


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (422, "must be less than or equal to cpu limit", ApiRefused),
        (403, "exceeded quota", ApiRefused),
        (500, "failed to create typed patch object: field not declared in schema", ApiRefused),
        (500, "etcdserver: request timed out", ApiServerError),
        (404, "the server could not find the requested resource", ApiNotFound),
        (409, "Apply failed with 1 conflict", ApiConflict),
    ],
)
def test_a_refusal_is_told_from_a_passing_failure(status, message, kind):
    kube, _ = answering({"message": message}, status=status)
    with pytest.raises(ApiServerError, match=f"^{message}$") as caught:
        kube.apply(MANIFEST, force=False)
    assert caught.type is kind


def test_a_lost_connection_is_told_from_an_answer():
    kube, request = answering({})
    request.side_effect = urllib3.exceptions.ProtocolError("reset")
    with pytest.raises(ApiUnreachable, match="cannot be reached"):
        kube.get(Kind.MODEL, "minilm")
