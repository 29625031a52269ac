"""Installs one release of the chart, in a namespace that enforces the restricted Pod Security level."""

import os
from pathlib import Path
from string import Template

import httpx
import pytest

from tests.checkpoints import photo
from tests.e2e import cluster


def pytest_runtestloop():
    # Otherwise the suite would install itself into whatever cluster kubectl points at.
    if "E2E_URL" not in os.environ:
        pytest.exit("run these tests with `make e2e`, which starts a cluster for them", returncode=2)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "cut_power" in item.fixturenames)  # Last, as the node stays down.
    for item in items:
        if cluster.PLAIN_PODS and item.get_closest_marker("needs_nodes"):
            item.add_marker(pytest.mark.skip(reason="it needs nodes: run `make e2e`"))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("Figures")
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, value in report.user_properties:
            terminalreporter.line(f"{name}: {value}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    result = yield
    if result.failed:
        try:
            state = cluster.report()
        except cluster.CommandFailed as error:
            state = f"could not be read: {error}"
        result.sections.append(("The cluster", state))
    return result


@pytest.fixture(scope="session")
def values():
    repository, tag = os.environ["E2E_IMAGE"].split(":")
    return {
        "image": {"repository": repository, "tag": tag},
        "service": {"type": "NodePort", "nodePort": httpx.URL(os.environ["E2E_URL"]).port},
        "gateway": {"grpc": {"enabled": True}},
        "env": [{"name": "HF_ENDPOINT", "value": "http://hub"}],
    }


@pytest.fixture(scope="session", autouse=True)
def release(values):
    """Install the chart. There is no teardown, because the cluster is deleted when the run ends."""
    for name in ("namespace.yaml", "hub.yaml"):
        manifest = Template((Path(__file__).with_name("manifests") / name).read_text()).substitute(
            namespace=cluster.NAMESPACE,
            image=os.environ["E2E_IMAGE"],
            claim_path=os.environ["E2E_CLAIM_PATH"],
        )
        cluster.kubectl("apply", "--filename=-", stdin=manifest)
    cluster.install_chart(values)
    cluster.kubectl("rollout", "status", "deployment/hub", "--timeout=1m")


@pytest.fixture
def gateway():
    with httpx.Client(base_url=os.environ["E2E_URL"], timeout=130, trust_env=False) as client:
        yield client


@pytest.fixture
def spare():
    """Return the node that callers do not connect to."""
    return os.environ["E2E_SPARE_NODE"]


@pytest.fixture
def post_cat(gateway):
    """Return a function that posts a photo of a tabby to a model, as raw JPEG."""
    jpeg = photo("chelsea")
    return lambda model: gateway.post(
        f"/models/{model}", content=jpeg, headers={"Content-Type": "image/jpeg"}
    )


@pytest.fixture
def apply():
    """Return a function that applies a model. The model is deleted only after any failure is reported."""
    names = set()

    def apply(name, spec):
        names.add(name)
        cluster.apply_model(name, spec)

    yield apply
    for name in names:
        cluster.delete_model(name)
