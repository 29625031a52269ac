"""Tests the upgrade from the last release to this checkout, and the rollback, with the manual's commands."""

import json
import os
import subprocess
import time
from functools import partial
from pathlib import Path
from string import Template

import httpx
import pytest
import yaml

from tests import manual
from tests.checkpoints import photo, tiny_encoder
from tests.e2e import cluster
from tests.e2e.traffic import Traffic

NAMESPACE = "serving"  # The manual's commands name it.
NODE_PORT = 30081  # kind-config.yaml publishes it. Kubernetes picks ports from 30086 upwards first.
CHART = "charts/batchyard"
GATE = "/tmp/may-load"
TEXTS = ("a cat", "a dog", "the cat sat on a mat")
CUSTOM = {"model": "model:Double", "processor": "model:Picture"}
SHARED = {"pool": "shared", "pinned": True}
MODELS = {
    "resnet": {"source": "pvc://models/microsoft/resnet-50", "engine": "torch", **SHARED},
    "embedder": {"source": "configmap://embedder", "engine": "torch", **SHARED},
    "gated": {
        "source": "pvc://models/versioned",
        "custom": CUSTOM | {"options": {"wait_for": GATE}},
        **SHARED,
    },
    "dedicated": {"source": "pvc://models/versioned", "custom": CUSTOM},
}

kubectl = partial(cluster.kubectl, namespace=NAMESPACE)
helm = partial(cluster.helm, namespace=NAMESPACE)

pytestmark = pytest.mark.needs_nodes


def listed(*arguments):
    return json.loads(kubectl("get", *arguments, "--output=json"))["items"]


def chart_version(source):
    return yaml.safe_load((source / CHART / "Chart.yaml").read_text())["version"]


def version_of(pod):
    return pod["spec"]["containers"][0]["image"].partition(":")[2]


def apply_crds(source):
    kubectl("apply", "--server-side", "--force-conflicts", "--filename", str(source / CHART / "crds"))


def revisions():
    return {each["metadata"]["name"]: each["status"]["servingRevision"] for each in listed("inferencemodels")}


def open_gate(version):
    """Let the shared pool's infer pod of this version finish loading, so that it replaces the other."""
    selector = "--selector=batchyard.dev/pool=shared,app.kubernetes.io/component=infer"
    (pod,) = cluster.until(
        f"an infer pod of {version} runs",
        lambda: [
            each["metadata"]["name"]
            for each in listed("pods", selector, "--field-selector=status.phase=Running")
            if version_of(each) == version
        ],
    )
    kubectl("exec", pod, "--", "touch", GATE)


def wait_until_only(version):
    """Wait until no pod of another version is left, even a stopping one, and the models are ready."""
    selector = "--selector=app.kubernetes.io/component notin (redis,test)"
    cluster.until(
        f"every pod runs {version}", lambda: set(map(version_of, listed("pods", selector))) == {version}, 180
    )
    kubectl("wait", "--for=condition=Ready", "inferencemodels", "--all", "--timeout=3m")


@pytest.fixture
def released():
    """Return the folder that has the source of the last release."""
    return Path(os.environ["E2E_RELEASED_SOURCE"])


@pytest.fixture
def old_release(released, values, tmp_path):
    """Install the last release with its own CRDs, and serve the models on it."""
    try:
        apply_crds(released)
        manifest = Template((Path(__file__).with_name("manifests") / "namespace.yaml").read_text())
        claim_path = os.environ["E2E_CLAIM_PATH"]
        kubectl(
            "apply", "--filename=-", stdin=manifest.substitute(namespace=NAMESPACE, claim_path=claim_path)
        )
        own = {
            "image": {"repository": values["image"]["repository"]},
            "service": {"type": "NodePort", "nodePort": NODE_PORT},
        }
        kubectl("create", "configmap", "embedder", f"--from-file={tiny_encoder(tmp_path / 'embedder')}")
        cluster.apply_object("ModelPool", "shared", NAMESPACE, spec={})
        for name, spec in MODELS.items():
            cluster.apply_object("InferenceModel", name, NAMESPACE, spec=spec)
        # The operator starts last, so that it makes the shared pool once, with the claim of its models.
        kubectl("wait", "--for=jsonpath={.status.phase}=Bound", "pvc/models", "--timeout=1m")
        helm("install", "batchyard", str(released / CHART), "--values=-", stdin=json.dumps(own))
        open_gate(chart_version(released))
        wait_until_only(chart_version(released))
        kubectl("rollout", "status", "deployment/batchyard-gateway", "--timeout=2m")
        yield
    finally:
        print_state()
        apply_crds(cluster.REPOSITORY)  # The other tests share them.
        helm("uninstall", "batchyard", "--ignore-not-found", "--no-hooks")
        kubectl("delete", "inferencemodels,modelpools", "--all")
        kubectl("delete", "namespace", NAMESPACE, "--wait=false")
        kubectl("delete", "pv", f"{NAMESPACE}-models", f"{NAMESPACE}-downloads", "--wait=false")


def print_state():
    """Print what pytest shows after a failure. The suite's own report covers only its namespace."""
    print(kubectl("get", "pods,inferencemodels", "--output=wide"))
    print(kubectl("get", "events", "--field-selector=type=Warning"))
    print(
        kubectl("logs", "--selector=app.kubernetes.io/component", "--prefix", "--tail=30", "--ignore-errors")
    )


class Caller:
    """Calls the models, and checks each answer. A built-in model must answer as it did on the old release."""

    def __init__(self, client):
        self._client, self._jpeg = client, photo("chelsea")
        self._labels, self._vectors = self._classify(), list(map(self._embed, TEXTS))
        assert len(set(map(tuple, self._vectors))) == len(TEXTS)
        assert "cat" in self._labels[0]["label"]

    def picture(self, _):
        labels = self._classify()
        assert [each["label"] for each in labels] == [each["label"] for each in self._labels]
        assert labels[0]["score"] == pytest.approx(self._labels[0]["score"], abs=0.01)
        time.sleep(0.5)  # Otherwise ResNet would take the cores that the new pods need to start.

    def text(self, number):
        at = number % len(TEXTS)
        assert self._embed(TEXTS[at]) == pytest.approx(self._vectors[at], abs=1e-4)
        time.sleep(0.1)

    def custom(self, model, number):
        """Return the versions of the three stages that answered."""
        answer = cluster.answer(self._client.post(f"/models/{model}", json={"inputs": number}))
        assert answer["y"] == 2 * number
        return tuple(answer["versions"])

    def _classify(self):
        headers = {"Content-Type": "image/jpeg"}
        return cluster.answer(self._client.post("/models/resnet", content=self._jpeg, headers=headers))

    def _embed(self, text):
        return cluster.answer(self._client.post("/models/embedder", json={"inputs": text}))


@pytest.fixture
def caller(old_release):
    url = httpx.URL(os.environ["E2E_URL"]).copy_with(port=NODE_PORT)
    with httpx.Client(base_url=url, timeout=130, trust_env=False) as client:
        yield Caller(client)


def test_this_operator_still_writes_statuses_under_the_crds_of_the_last_release(released, apply):
    try:
        apply_crds(released)
        apply("early", {"source": "pvc://models/versioned", "custom": CUSTOM})
        cluster.wait_for("early", "Ready")
        status = cluster.get("inferencemodel", "early")["status"]
        assert status["serving"] and "servingRevisionName" not in status
        assert "the CRDs are outdated" in cluster.logs(cluster.pod_of("batchyard-operator"))
    finally:
        apply_crds(cluster.REPOSITORY)


@pytest.mark.timeout(900)
def test_an_upgrade_from_the_last_release_and_its_rollback_fail_no_request(caller, released, record_property):
    old, new = chart_version(released), chart_version(cluster.REPOSITORY)
    served = revisions()
    _, upgrade = manual.fenced(manual.page("docs/operations.md", "Upgrading"))[0]

    def watch_rollout(before, after, *others):
        """Keep the infer pod of `before` until it has served between workers of `after`, then replace it."""
        mixed = {(after, before, after)}
        cluster.until("both releases serve one request", lambda: set(gated.wait_for_more(5)) == mixed, 180)
        for traffic in others:
            traffic.wait_for_more(5)
        open_gate(after)
        wait_until_only(after)
        for traffic in (gated, dedicated):
            assert traffic.wait_for_more(5)[-1] == (after,) * 3
        assert revisions() == served

    with (
        Traffic(partial(caller.custom, "gated"), callers=2) as gated,
        Traffic(partial(caller.custom, "dedicated"), callers=2) as dedicated,
        Traffic(caller.text, callers=1) as texts,
    ):
        assert set(gated.results + dedicated.results) == {(old,) * 3}
        with Traffic(caller.picture, callers=2) as pictures:
            subprocess.run(["bash", "-euc", upgrade], cwd=cluster.REPOSITORY, check=True)
            watch_rollout(old, new, texts, pictures)
        # The manual says to pause pictures for a rollback to 0.1.0.
        helm("rollback", "batchyard")
        watch_rollout(new, old, texts)
    caller.picture(0)
    for name, traffic in {
        "shared": gated,
        "dedicated": dedicated,
        "text": texts,
        "pictures": pictures,
    }.items():
        record_property(f"an upgrade from {old} and back, {name}", traffic)
