"""Tests the cluster's quick start, command by command."""

import json
import os

from tests import manual
from tests.e2e import cluster
from tests.reader import reading


def test_the_quick_start_serves_two_models_and_leaves_nothing(tmp_path, request):
    request.addfinalizer(lambda: [cluster.delete_model(name) for name in ("resnet-50", "scale")])
    # The current namespace is the release's, as `make kind-up` leaves it.
    config = json.loads(cluster.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
    config["contexts"][0]["context"]["namespace"] = cluster.NAMESPACE
    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_text(json.dumps(config))
    gateway = {"localhost:30080": os.environ["E2E_URL"].removeprefix("http://")}
    with reading(tmp_path, {"KUBECONFIG": str(kubeconfig)}, gateway) as reader:
        reader.follow(manual.page("docs/quickstart-cluster.md"))
    cluster.until("their pods are gone", lambda: not cluster.pods("resnet-50") + cluster.pods("scale"))
