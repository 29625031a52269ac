"""Provides the texts that the benchmarks send: real English paragraphs of mixed length."""

import random
from pydoc_data.topics import topics


def texts() -> list[str]:
    """Return the paragraphs of Python's language reference, without its code and tables, in a fixed order."""
    paragraphs = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
    chosen = sorted(p for p in paragraphs if len(p.split()) >= 4 and sum(map(str.isalpha, p)) > 0.7 * len(p))
    random.Random(0).shuffle(chosen)
    return chosen
