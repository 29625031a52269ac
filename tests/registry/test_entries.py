import pytest

from batchyard.errors import UnknownModel
from batchyard.registry.entries import entry
from batchyard.registry.naming import Catalog, clashes
from batchyard.registry.pins import Pin
from batchyard.resources.specs import parse_model


def served(name="model", pinned="hf://org/model@1", **spec):
    return entry(name, parse_model(name, {"source": "hf://org/model"} | spec), Pin(pinned))


@pytest.mark.parametrize(
    "change",
    [{"pinned": "hf://org/model@2"}, {"revision": "2"}, {"engine": "torch"}, {"batching": {"maxSize": 2}}],
)
def test_what_the_stages_load_makes_a_new_revision(change):
    assert served(**change).revision.id != served().revision.id


@pytest.mark.parametrize("change", [{"aliases": ["a"]}, {"parameters": {"top_k": 1}}, {"timeoutSeconds": 5}])
def test_what_only_the_gateway_reads_loads_nothing(change):
    assert served(**change) != served()
    assert served(**change).revision == served().revision


def test_the_newer_of_two_claims_to_a_name_is_refused_whole():
    refused = clashes([("old", ["shared"]), ("new", ["own", "shared"]), ("newest", ["own"]), ("shared", [])])
    assert refused == dict.fromkeys(["new", "shared"], "the name 'shared' is taken by the older model 'old'")


def test_an_alias_finds_its_model_and_a_typo_gets_a_hint():
    catalog = Catalog("1", [served("minilm", aliases=["org/Mini"])])
    assert catalog.find("org/Mini").name == "minilm"
    with pytest.raises(UnknownModel, match="did you mean 'minilm'"):
        catalog.find("minlm")
