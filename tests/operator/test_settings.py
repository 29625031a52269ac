"""Tests how the operator reads the chart's defaults for pools."""

import os

import pytest

from batchyard.errors import SetupError
from batchyard_operator.settings import OperatorSettings


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("BATCHYARD_")]:
        monkeypatch.delenv(name)
    for name in ("NAMESPACE", "REDIS_SECRET", "SHM_CLAIM"):
        monkeypatch.setenv(f"BATCHYARD_{name}", "x")


def test_pool_defaults_are_json_in_camel_case(monkeypatch):
    monkeypatch.setenv("BATCHYARD_POOL_DEFAULTS", '{"image": "a:1", "preprocess": {"maxReplicas": 2}}')
    settings = OperatorSettings.read()
    assert settings.pool_defaults.preprocess.max_replicas == 2
    assert settings.image_pull_policy == "IfNotPresent"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "required"),
        ("{", "Expecting"),
        ("{}", "image is required"),
        ('{"imag": 1}', "did you mean 'image'"),
    ],
)
def test_bad_pool_defaults_are_named(monkeypatch, text, message):
    monkeypatch.setenv("BATCHYARD_POOL_DEFAULTS", text)
    with pytest.raises(SetupError, match=f"BATCHYARD_POOL_DEFAULTS: .*{message}"):
        OperatorSettings.read()
