"""Maps the `input_type` of an embedding request, which says what its texts are for, to a model's prompts.

Callers name a purpose, as in Cohere's API, while each checkpoint has names of its own for its prompts. The
gateway checks the value with this module, so it must stay free of NumPy.
"""

from collections.abc import Mapping
from typing import Any

from batchyard.errors import InvalidInput
from batchyard.tasks.base.parameters import read_choice

PURPOSES = {
    "search_query": "query",
    "search_document": "document",
    "query": "query",
    "document": "document",
    "passage": "document",
    "classification": "classification",
    "clustering": "clustering",
}
"""The purpose of each value of `input_type`."""

_PROMPT_NAMES = {
    "query": ("query", "search_query", "retrieval.query", "web_search_query", "s2p_query"),
    "document": ("document", "passage", "corpus", "search_document", "retrieval.passage"),
    "classification": ("classification", "Classification"),
    "clustering": ("clustering", "Clustering", "separation"),
}
"""What checkpoints call the prompt for each purpose, in the order in which the names are tried."""


def read_purpose(parameters: Mapping[str, Any]) -> str | None:
    """Return the purpose that `input_type` names, or None if it was left out."""
    input_type = read_choice(parameters, "input_type", PURPOSES)
    if input_type and parameters.get("prompt_name") is not None:
        raise InvalidInput("input_type and prompt_name both choose the prompt: set one of them to null")
    return PURPOSES.get(input_type or "")


def prompt_for_input_type(parameters: Mapping[str, Any], prompts: Mapping[str, str]) -> str | None:
    """Return the model's prompt for `input_type`, or None if there is none, so that the usual one applies.

    Every encoder has a `query` and a `document` prompt, which may be empty. One with a text is preferred.
    """
    found = [
        prompts[name] for name in _PROMPT_NAMES.get(read_purpose(parameters) or "", ()) if name in prompts
    ]
    return next(filter(None, found), "") if found else None
