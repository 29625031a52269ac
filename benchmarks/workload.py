"""The models that are measured, and their texts: real prose of mixed length."""

import random
from pydoc_data.topics import topics

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256
EXPORTED = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
"""The same model, as someone has exported it by hand."""
IMAGE_MODEL = "microsoft/resnet-50"


def texts() -> list[str]:
    """The paragraphs of Python's own reference, without its code and tables."""
    paragraphs = {" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n")}
    prose = sorted(p for p in paragraphs if len(p.split()) >= 4 and sum(map(str.isalpha, p)) > 0.7 * len(p))
    random.Random(0).shuffle(prose)
    return prose
