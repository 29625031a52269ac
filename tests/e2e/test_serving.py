"""Tests ResNet-50, from `kubectl apply` to the right label."""

import re

import pytest

from tests.e2e import cluster

RESNET = {"source": "pvc://models/microsoft/resnet-50"}
CATS = {"Egyptian cat", "tabby, tabby cat", "tiger cat"}
TENSOR_BYTES = 3 * 224 * 224


def classify_ten(post_cat, model):
    """Return how infer says that it got its tensors, and the bytes that Redis received for each photo."""
    before = cluster.redis_bytes_received()
    responses = [post_cat(model) for _ in range(10)]
    received = (cluster.redis_bytes_received() - before) / len(responses)
    assert {cluster.answer(response)[0]["label"] for response in responses} <= CATS
    timings = [response.headers["Server-Timing"] for response in responses]
    return {re.search(r'infer;dur=[\d.]+;desc="[^"]*, ([^"]+)"', each)[1] for each in timings}, received


@pytest.fixture(scope="class")
def resnet():
    with cluster.served("resnet", RESNET):
        yield


@pytest.mark.usefixtures("resnet")
class TestFromAClaim:
    def test_a_photo_gets_the_right_label(self, post_cat):
        best = cluster.answer(post_cat("resnet"))[0]
        assert best["label"] in CATS
        assert best["score"] > 0.3

    def test_the_three_stages_are_pods_on_one_node(self):
        pods = cluster.pods("resnet")
        stages = [pod["metadata"]["labels"]["app.kubernetes.io/component"] for pod in pods]
        assert sorted(stages) == sorted(cluster.STAGES)
        assert len(cluster.get("nodes")["items"]) > 1
        assert len({pod["spec"]["nodeName"] for pod in pods}) == 1

    def test_the_tensor_crosses_pods_in_shared_memory(self, post_cat):
        routes, received = classify_ten(post_cat, "resnet")
        assert routes == {"shared memory"}
        # The header is only what Batchyard reports, so Redis's byte count checks it independently.
        assert received < TENSOR_BYTES / 2

    @pytest.mark.needs_nodes
    def test_a_pool_sees_none_of_the_nodes_other_shared_memory(self):
        mounts = cluster.kubectl("exec", "deployment/resnet-infer", "--", "cat", "/proc/self/mountinfo")
        roots = {fields[4]: fields[3] for fields in map(str.split, mounts.splitlines())}
        assert roots["/dev/shm"] == f"/batchyard/{cluster.NAMESPACE}/resnet"


def test_pods_that_share_no_memory_pass_the_tensor_through_redis(apply, post_cat):
    private = {"env": [{"name": "BATCHYARD_SHM_DIR", "value": "/tmp"}]}
    apply("apart", RESNET | {"engine": "torch", "dedicatedPool": private})
    cluster.wait_for("apart", "Ready")
    routes, received = classify_ten(post_cat, "apart")
    assert routes == {"Redis"}
    assert received > TENSOR_BYTES
