import pytest

from batchyard.errors import UnknownModel
from batchyard.registry.naming import SUGGESTION_RANGE, RegistrySnapshot, assign_names
from tests.stacks import probe, served

CLAIMS = [("old", ["shared"]), ("new", ["own", "shared"]), ("newest", ["own"]), ("shared", [])]


def test_the_newer_of_two_claims_to_a_name_is_refused_whole():
    why = "the name 'shared' is taken by the older model 'old': choose another"
    assert assign_names(CLAIMS).refused == dict.fromkeys(["new", "shared"], why)


def test_a_model_that_serves_loses_only_the_alias_that_is_taken():
    owners, refused = assign_names(CLAIMS, serving={"new", "shared"})
    assert owners == {"old": "old", "shared": "old", "new": "new", "own": "new"}
    assert refused.keys() == {"new", "newest", "shared"}


def test_an_alias_finds_its_model_and_a_typo_gets_a_hint():
    catalog = RegistrySnapshot("1", [served(probe("minilm", aliases=["org/Mini"]))])
    assert catalog.find("org/Mini").name == "minilm"
    with pytest.raises(UnknownModel, match="did you mean 'minilm'"):
        catalog.find("minlm")


def test_a_hint_is_found_among_thousands_with_few_comparisons():
    catalog, compared = (
        RegistrySnapshot("1", [served(probe(f"model-{number:04}")) for number in range(2000)]),
        [],
    )
    with pytest.raises(UnknownModel, match="did you mean 'model-1500'"):
        catalog.find("model-1500x", lambda model: not compared.append(model))
    assert len(compared) == 2 * SUGGESTION_RANGE
