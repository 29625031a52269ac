"""Compares answers that choose among classes: a classifier's labels, and a tabular model's predictions."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from batchyard.tasks.answer_comparison.scores import is_similar_score
from batchyard.tasks.json_difference import find_difference

NEAR_TIE = 0.02
"""Two labels whose scores are this close may change places."""
LONE_PROBABILITY = 0.25
"""How much the probability of an answer's only label may change, unless both are over a half."""
REGRESSION = 0.05
"""How much a regressor's prediction may change, as a share of its size."""


def labels_agree(old: Any, new: Any) -> bool:
    """Compare the top labels, or the labels that apply if there are several."""
    if isinstance(old[0], list):  # A text with several masks has a list for each.
        return all(labels_agree(*pair) for pair in zip(old, new, strict=True))
    if "token_str" in old[0]:
        return best_agree(*(scores_by(each, lambda entry: entry["token_str"].strip()) for each in (old, new)))
    before, after = (scores_by(each, lambda entry: entry["label"]) for each in (old, new))
    if len(before) == len(after) == 1:
        # A regressor, or a classifier with one output, always gives the same label. Its score is the answer.
        return before.keys() == after.keys() and _lone_labels_agree(*before.values(), *after.values())
    applying = [{label for label, score in each.items() if score > 0.5} for each in (before, after)]
    if max(map(len, applying)) > 1 and all(0 <= score <= 1 for score in (*before.values(), *after.values())):
        changed = applying[0] ^ applying[1]
        if any(abs(before.get(each, 0.5) - after.get(each, 0.5)) > NEAR_TIE for each in changed):
            return False
        if min(before.values()) <= 0.5:  # If every label applies, only their order can differ.
            return True
    return best_agree(before, after)


def scores_by(entries: Any, name: Callable[[Any], Hashable]) -> dict[Hashable, float]:
    scores: dict[Hashable, float] = {}
    for entry in entries:  # They come best first, and two classes may have one name.
        scores.setdefault(name(entry), float(entry["score"]))
    return scores


def _lone_labels_agree(old: float, new: float) -> bool:
    if 0 <= old <= 1 and 0 <= new <= 1:
        return min(old, new) > 0.5 or abs(old - new) <= LONE_PROBABILITY
    return is_similar_score(old, new)


def best_agree(old: Mapping[Any, float], new: Mapping[Any, float]) -> bool:
    """Return whether both have the same best choice, or a near tie between their two best choices."""
    before, after = max(old, key=old.__getitem__), max(new, key=new.__getitem__)
    if before == after or before not in new or after not in old:
        return bool(before == after)
    gap = max(old[before] - old[after], new[after] - new[before])
    # Rounding changes the scores. If they are the same and only their labels differ, the labels were swapped.
    is_relabelled = abs(old[before] - new[after]) < gap / 100
    return gap <= NEAR_TIE and not is_relabelled


def predictions_agree(old: Any, new: Any) -> bool:
    """Compare a row's class, its likeliest class, or the numbers that a regressor gives it."""
    if isinstance(old, dict):
        return old.keys() == new.keys() and all(predictions_agree(old[name], new[name]) for name in old)
    if _are_probabilities(old) and _are_probabilities(new):
        return len(old) == len(new) and best_agree(dict(enumerate(old)), dict(enumerate(new)))
    return find_difference(old, new, _is_similar_prediction) is None


def _are_probabilities(values: Any) -> bool:
    is_list = isinstance(values, list) and len(values) > 1
    return (
        is_list and all(type(each) is float and each >= 0 for each in values) and abs(sum(values) - 1) < 1e-3
    )


def _is_similar_prediction(old: float, new: float) -> bool:
    """Two whole numbers are classes, even in a model that was fitted on them as floats."""
    return bool(old % 1 or new % 1) and math.isclose(old, new, rel_tol=REGRESSION, abs_tol=1e-6)
