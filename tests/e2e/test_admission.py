"""What the API server refuses, before the operator sees it."""

import pytest

from tests.e2e import cluster

SOURCE = {"source": "pvc://models/microsoft/resnet-50"}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (SOURCE | {"batching": {"maxSzie": 8}}, 'unknown field "spec.batching.maxSzie"'),
        (
            SOURCE | {"dedicatedPool": {"preprocess": {"minReplicas": 3, "maxReplicas": 2}}},
            "minReplicas must not exceed maxReplicas",
        ),
        (SOURCE | {"engine": "onnx", "precision": "float16"}, "the onnx engine runs float32 on a CPU"),
    ],
    ids=["misspelt", "replicas", "engine"],
)
def test_a_bad_spec_is_refused_at_apply(apply, spec, message):
    with pytest.raises(cluster.CommandFailed, match=message):
        apply("refused", spec)


def test_the_namespace_really_enforces_the_restricted_level():
    with pytest.raises(cluster.CommandFailed, match='violates PodSecurity "restricted'):
        cluster.kubectl("run", "plain", "--image=unused", "--dry-run=server")
