"""Tests the rules by which two revisions' answers agree. `test_samples` tries them on real checkpoints."""

import base64
import io
import struct

import msgspec
import numpy as np
import pytest
from PIL import Image

from batchyard.messages import WireTensor
from batchyard.tasks.answer_comparison import count_agreeing
from batchyard.tasks.catalog import TASKS


def count(task, serving, candidate):
    encoded = ([msgspec.json.encode(answer) for answer in each] for each in (serving, candidate))
    return count_agreeing(task, *encoded, is_packed=False)


def labels(**scores):
    return [{"label": label, "score": score} for label, score in scores.items()]


def tokens(**scores):
    return [{"token_str": token, "score": score} for token, score in scores.items()]


def entity(label, start, score=0.9):
    return {"entity_group": label, "start": start, "end": start + 3, "score": score}


def answer(start, score):
    return {"answer": "…", "start": start, "end": start + 3, "score": score}


def box(label, left, score=0.9):
    return {"label": label, "score": score, "box": {"xmin": left, "ymin": 0, "xmax": left + 99, "ymax": 99}}


def sparse(*entries):
    return [{"index": index, "value": value} for index, value in entries]


def png(levels):
    Image.fromarray(np.asarray(levels, np.uint8)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def halves(left, right, edge=50):
    is_left = np.tile(np.arange(100) < edge, (60, 1))
    return [{"label": left, "mask": png(255 * is_left)}, {"label": right, "mask": png(255 * ~is_left)}]


VECTOR, NOISE = np.random.default_rng(0).normal(size=(2, 64))
SLOPE = np.add.outer(np.arange(100), np.arange(150))
SPEECH = "it was the best of times it was the worst of times"
CLASSIFIER, READER, SPEAKER = "text-classification", "question-answering", "automatic-speech-recognition"

CASES = [  # Each has the task, the serving revision's answer, one that agrees and one that does not.
    (CLASSIFIER, labels(a=0.9, b=0.1), labels(a=0.6, b=0.4), labels(b=0.9, a=0.1)),
    (CLASSIFIER, labels(a=0.504, b=0.496), labels(b=0.502, a=0.498), labels(b=0.504, a=0.496)),
    (CLASSIFIER, labels(a=0.9, b=0.8, c=0.1), labels(b=0.9, a=0.7, c=0.2), labels(a=0.9, b=0.2, c=0.1)),
    (CLASSIFIER, labels(a=0.9, b=0.8), labels(a=0.9, b=0.7), labels(b=0.9, a=0.8)),
    (CLASSIFIER, labels(only=0.95), labels(only=0.6), labels(only=0.1)),
    (CLASSIFIER, labels(stars=4.5), labels(stars=4.4), labels(stars=2.0)),
    (CLASSIFIER, labels(a=0.9, b=0.1), labels(a=0.9), labels(b=0.9)),
    ("fill-mask", [tokens(a=0.5), tokens(b=0.5)], [tokens(a=0.1), tokens(b=0.9)], [tokens(a=0.5)] * 2),
    ("token-classification", [entity("PER", 0)], [entity("PER", 0, 0.6)], [entity("LOC", 0)]),
    ("token-classification", [entity("PER", 0)], [entity("PER", 0, 0.6)], []),
    (READER, answer(0, 0.9), [answer(0, 0.5), answer(7, 0.2)], answer(7, 0.9)),
    (READER, [answer(0, 0.41), answer(7, 0.4)], [answer(7, 0.405), answer(0, 0.4)], [answer(9, 0.4)]),
    ("object-detection", [box("cat", 0)], [box("cat", 10)], [box("dog", 0)]),
    ("object-detection", [box("cat", 0)], [box("cat", 10)], [box("cat", 60)]),
    ("object-detection", [box("a", 0), box("a", 200)], [box("a", 200), box("a", 0), box("b", 9, 0.5)], []),
    (SPEAKER, {"text": "Hello, World!"}, {"text": " hello world"}, {"text": "hello word"}),
    (SPEAKER, {"text": SPEECH}, {"text": f"{SPEECH} too"}, {"text": SPEECH[:30]}),
    (SPEAKER, {"text": "今天天气很好我们去公园散步"}, {"text": "今天天气真好，我们去公园散步"}, {"text": ""}),  # noqa: RUF001
    ("text-ranking", 0.9, 0.85, 0.3),
    ("sentence-similarity", [0.9, 0.1, 0.5], [0.7, 0.3, 0.4], [0.5, 0.1, 0.9]),
    ("feature-extraction", [0.9, 0.7, 0.8], [0.89, 0.7, 0.8], [0.7, 0.9, 0.8]),
    ("feature-extraction", VECTOR.tolist(), (3 * VECTOR + NOISE / 3).tolist(), NOISE.tolist()),
    ("feature-extraction", VECTOR.tolist(), (VECTOR / 2).tolist(), VECTOR[:32].tolist()),
    ("feature-extraction", labels(cat=0.9, dog=0.1), labels(cat=0.8, dog=0.2), labels(dog=0.8, cat=0.2)),
    ("sparse-embedding", sparse((1, 2.0)), sparse((1, 2.1), (7, 0.1)), sparse((2, 2.0))),
    ("multi-vector-embedding", [[1, 0], [0, 1]], [[1, 0.1], [0, 1]], [[0, 1], [1, 0]]),
    ("image-segmentation", halves("sky", "sea"), halves("sky", "sea", 53), halves("sea", "sky")),
    ("depth-estimation", {"depth": png(SLOPE)}, {"depth": png(SLOPE + 3)}, {"depth": png(SLOPE[::-1])}),
    ("tabular", 100, 100.0, 101),
    ("tabular", 100.0, 100, 101.0),
    ("tabular", 0.0021, 0.00211, 0.004),
    ("tabular", [0.7, 0.2, 0.1], [0.5, 0.4, 0.1], [0.2, 0.7, 0.1]),
    (None, {"x": [1.0, "a"], "id": 1000}, {"id": 1000, "x": [1.005, "a"]}, {"x": [1.0, "a"], "id": 1001}),
    (None, [1, 500.0], [1.0, 501.0], [True, 500.0]),
    ("tensor", {"y": [1.0]}, {"y": [1.001]}, {"y": [1.0, 2.0]}),
]


@pytest.mark.parametrize(("task", "serving", "alike", "unlike"), CASES)
def test_a_small_change_agrees_and_another_answer_does_not(task, serving, alike, unlike):
    assert (count(task, [serving], [alike]), count(task, [serving], [unlike])) == (1, 0)


def test_a_reranker_is_compared_by_its_order_of_the_list():
    scores = [0.9, 0.1, 0.5, 0.51]
    assert count("text-ranking", scores, [8.0, -3.0, 1.0, 0.0]) == 4
    assert count("text-ranking", scores, [0.1, 0.9, 0.5, 0.51]) == 2
    assert count("text-ranking", scores, [0.9, 0.1, 0.5, "high"]) == 3


@pytest.mark.parametrize("task", [None, "juggling", *TASKS])
@pytest.mark.parametrize("is_packed", [False, True])
def test_an_odd_answer_disagrees_and_raises_nothing(task, is_packed):
    odd = [b"", b"\xff", b"null", b'"a"', b"[null]", b"[[[1]]]", b'{"a":1}', b"1" * 400, b"[" * 5000]
    for old in odd:
        others = [each for each in odd if each != old]
        assert count_agreeing(task, [old] * len(others), others, is_packed=is_packed) == 0
    assert count_agreeing(task, [b"1"], [], is_packed=is_packed) == 0


def test_packed_tensors_are_compared_by_name_shape_and_value():
    def packed(*values, name="y", shape=(2,)):
        numbers = WireTensor(name, "FP16", shape, struct.pack("<2e", *values))
        return msgspec.msgpack.encode([numbers, WireTensor("text", "BYTES", (), b"\1\0\0\0a")])

    others = [
        packed(0.805, 0.2),
        packed(0.6, 0.4),
        packed(0.8, 0.2, name="z"),
        packed(0.8, 0.2, shape=(1, 2)),
    ]
    for task, expected in ((None, [1, 0, 0, 0]), ("tabular", [1, 1, 0, 0])):
        assert [
            count_agreeing(task, [packed(0.8, 0.2)], [each], is_packed=True) for each in others
        ] == expected
