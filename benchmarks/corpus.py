"""The texts that are sent: real prose of mixed length."""

import random
from pydoc_data.topics import topics


def texts() -> list[str]:
    """The paragraphs of Python's own reference, without its code and tables."""
    paragraphs = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
    prose = sorted(p for p in paragraphs if len(p.split()) >= 4 and sum(map(str.isalpha, p)) > 0.7 * len(p))
    random.Random(0).shuffle(prose)
    return prose
