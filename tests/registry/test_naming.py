"""Tests finding a model in the registry by name."""

import pytest

from batchyard.errors import UnknownModel
from batchyard.registry.naming import SUGGESTION_RANGE, RegistrySnapshot
from tests.stacks import probe, served


def test_an_alias_finds_its_model_and_a_typo_gets_a_hint():
    registry = RegistrySnapshot("1", [served(probe("minilm", aliases=["org/Mini"]))])
    assert registry.find("org/Mini").name == "minilm"
    with pytest.raises(UnknownModel, match="did you mean 'minilm'"):
        registry.find("minlm")


def test_a_hint_is_found_among_thousands_with_few_comparisons():
    registry, compared = (
        RegistrySnapshot("1", [served(probe(f"model-{number:04}")) for number in range(2000)]),
        [],
    )
    with pytest.raises(UnknownModel, match="did you mean 'model-1500'"):
        registry.find("model-1500x", lambda model: not compared.append(model))
    assert len(compared) == 2 * SUGGESTION_RANGE
