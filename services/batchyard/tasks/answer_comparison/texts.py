"""Compares answers that are text or parts of it: entities, answers to a question, and transcripts."""

import difflib
import re
import unicodedata
from typing import Any

from batchyard.tasks.answer_comparison.labels import best_agree, scores_by
from batchyard.tasks.answer_comparison.scores import MIN_SHARE

_MAX_WORDS = 1000
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese are written without spaces, so each character counts as a word."""
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")


def spans_agree(old: Any, new: Any) -> bool:
    """Compare the best answers to a question, or all the entities of a text."""
    old, new = ([each] if isinstance(each, dict) else list(each) for each in (old, new))
    if old and "answer" in old[0]:
        return best_agree(
            *(scores_by(each, lambda span: (span["start"], span["end"])) for each in (old, new))
        )
    before, after = (
        {(span.get("entity_group") or span["entity"], span["start"], span["end"]) for span in each}
        for each in (old, new)
    )
    return 2 * len(before & after) >= MIN_SHARE * (len(before) + len(after))


def transcripts_agree(old: Any, new: Any) -> bool:
    before, after = (_words(each["text"])[:_MAX_WORDS] for each in (old, new))
    blocks = difflib.SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    return sum(each.size for each in blocks) >= MIN_SHARE * max(len(before), len(after))


def _words(text: str) -> list[str]:
    """Split a transcript into words, without case or punctuation."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("-", " ")
    marks = {ord(each): None for each in set(text) if unicodedata.category(each).startswith("P")}
    return _WORD.findall(text.translate(marks))
