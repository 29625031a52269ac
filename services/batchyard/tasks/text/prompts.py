"""Chooses the prompt that goes before a text."""

from collections.abc import Mapping
from typing import Any

from batchyard.tasks.base.parameters import read_choice
from batchyard.tasks.checkpoints.sentence_modules import SentenceSettings
from batchyard.tasks.text.input_types import prompt_for_input_type


def read_prompt(parameters: Mapping[str, Any], settings: SentenceSettings) -> str:
    """Return the prompt for `input_type` or `prompt_name`, or else the default one, which may be empty."""
    if (chosen := prompt_for_input_type(parameters, settings.prompts)) is not None:
        return chosen
    name = read_choice(parameters, "prompt_name", settings.prompts) or settings.default_prompt
    return settings.prompts.get(name or "", "")
