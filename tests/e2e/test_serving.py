"""ResNet-50, from `kubectl apply` to the right label."""

import re

import pytest

from tests.e2e import cluster

CATS = {"Egyptian cat", "tabby, tabby cat", "tiger cat"}
TENSOR_BYTES = 3 * 224 * 224 * 4


def redis_bytes_received():
    stats = cluster.kubectl("exec", "deployment/batchyard-redis", "--", "redis-cli", "info", "stats")
    return int(re.search(r"total_net_input_bytes:(\d+)", stats)[1])


class TestFromAClaim:
    @pytest.fixture(scope="class", autouse=True)
    def resnet(self):
        with cluster.applied("resnet", {"source": "pvc://models/microsoft/resnet-50"}):
            yield

    @pytest.fixture(autouse=True)
    def ready(self, resnet):
        cluster.wait_for("resnet", "Ready")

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
        before = redis_bytes_received()
        responses = [post_cat("resnet") for _ in range(10)]
        received = redis_bytes_received() - before

        for response in responses:
            assert cluster.answer(response)[0]["label"] in CATS
            assert re.search(r'infer;dur=[\d.]+;desc="[^"]*shared memory"', response.headers["Server-Timing"])
        # The header is the product's own word. Redis's count shows that it saw the photos, and no tensors.
        photos = sum(len(response.request.content) for response in responses)
        assert photos < received < len(responses) * TENSOR_BYTES / 4

    def test_a_pool_sees_none_of_the_nodes_other_shared_memory(self):
        mounts = cluster.kubectl("exec", "deployment/resnet-infer", "--", "cat", "/proc/self/mountinfo")
        roots = {fields[4]: fields[3] for fields in map(str.split, mounts.splitlines())}
        assert roots["/dev/shm"] == f"/batchyard/{cluster.NAMESPACE}/resnet"


def test_the_example_downloads_its_checkpoint_from_a_hub(post_cat, request):
    request.addfinalizer(lambda: cluster.delete_model("resnet-50"))
    cluster.kubectl("apply", "--filename", str(cluster.REPOSITORY / "examples/resnet-50.yaml"))
    cluster.wait_for("resnet-50", "Ready")
    assert cluster.answer(post_cat("resnet-50"))[0]["label"] in CATS
