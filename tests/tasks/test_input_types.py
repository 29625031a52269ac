"""`input_type` chooses whichever prompt a checkpoint has for that purpose."""

import numpy as np
import pytest

from batchyard.errors import InvalidInput
from batchyard.tasks.text.input_types import prompt_for_input_type
from tests.checkpoints import Pipeline
from tests.tasks import retrievers

EMPTY_ROLES = {"query": "", "document": ""}


@pytest.mark.parametrize(
    ("input_type", "prompts", "expected"),
    [
        ("search_query", {"query": "q", "search_query": "s"}, "q"),
        ("search_document", {"passage": "p"}, "p"),
        ("passage", {"document": "d", "passage": "p"}, "d"),
        ("query", {"retrieval.query": "r", "retrieval.passage": "p"}, "r"),
        ("clustering", {"Clustering": "c"}, "c"),
        ("search_document", {"query": "q"}, ""),
        ("classification", {"query": "q"}, None),
        (None, {"query": "q"}, None),
    ],
)
def test_a_purpose_finds_its_prompt(input_type, prompts, expected):
    assert prompt_for_input_type({"input_type": input_type}, EMPTY_ROLES | prompts) == expected


def test_it_cannot_be_combined_with_a_prompts_name():
    with pytest.raises(InvalidInput, match="both choose the prompt"):
        prompt_for_input_type({"input_type": "query", "prompt_name": "query"}, EMPTY_ROLES)


def test_it_also_chooses_the_route_of_a_model_that_has_two(tmp_path, settings):
    ours = Pipeline(retrievers.routed(tmp_path / "model"), settings)
    found = [ours.one("the cat", input_type=each) for each in ("search_query", "search_document")]
    expected = [ours.one("the cat", prompt_name=each) for each in ("query", "document")]
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert not np.allclose(*found)
