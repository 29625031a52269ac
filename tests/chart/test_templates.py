"""What helm makes of the values."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from batchyard_operator.objects import WATCHED

REPOSITORY = Path(__file__).parents[2]
HELM = shutil.which("helm", path=REPOSITORY / "build/tools/bin") or shutil.which("helm")

pytestmark = pytest.mark.skipif(not HELM, reason="needs helm, which `make lint` installs")


def helm_template(values):
    command = [HELM, "template", REPOSITORY / "charts/batchyard", "--kube-version=1.34.0", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(kind, name, **values):
    done = helm_template(values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return next(each for each in objects if (each["kind"], each["metadata"]["name"]) == (kind, name))


def gateway(**values):
    """Its variables, and its mounts with their volumes by path."""
    pod = render("Deployment", "batchyard-gateway", gateway=values)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    volumes = {each["name"]: each for each in pod["volumes"]}
    return (
        {each["name"]: each.get("value") for each in container["env"]},
        {each["mountPath"]: each | volumes[each["name"]] for each in container["volumeMounts"]},
    )


def test_the_gateway_gets_its_secret_as_a_folder_that_it_can_read_and_that_follows_edits():
    env, mounts = gateway(apiKeysSecret="all.keys")
    mount = mounts[env["BATCHYARD_API_KEYS_FILE"]]
    assert mount["secret"] == {"secretName": "all.keys", "optional": True, "defaultMode": 0o444}
    assert "subPath" not in mount


@pytest.mark.parametrize("values", [{}, {"apiKeysSecret": None, "env": None}], ids=["default", "older"])
def test_without_a_secret_the_gateway_asks_for_no_key(values):
    env, mounts = gateway(**values)
    assert "BATCHYARD_API_KEYS_FILE" not in env and mounts.keys() == {"/tmp", "/cache"}


def test_the_gateway_has_variables_of_its_own():
    env, _ = gateway(env=[{"name": "BATCHYARD_REPLAY", "value": "false"}])
    assert env["BATCHYARD_REPLAY"] == "false"


def test_no_variable_that_the_chart_sets_can_be_given_again():
    for name in gateway(apiKeysSecret="keys")[0]:
        done = helm_template({"gateway": {"apiKeysSecret": "keys", "env": [{"name": name, "value": "x"}]}})
        assert f"gateway.env: {name} is set by the chart" in done.stderr


def test_the_operator_may_watch_what_it_watches_and_only_get_secrets():
    rules = render("Role", "batchyard-operator")["rules"]
    verbs = {resource: rule["verbs"] for rule in rules for resource in rule["resources"]}
    assert verbs["secrets"] == ["get"]
    assert {name for name in verbs if "watch" in verbs[name]} == {kind.plural for kind in WATCHED}
