import numpy as np
import pytest

from batchyard.engines.comparison import differing

RIGHT = np.array([[1.0, -2.0, 0.5]])


@pytest.mark.parametrize(
    ("found", "passes_for"),
    [
        (RIGHT + 1e-4, ["float32", "float16", "bfloat16", "int8"]),
        (RIGHT + 1e-2, ["float16", "bfloat16", "int8"]),
        (RIGHT + 0.3, ["int8"]),
        (RIGHT[:, ::-1] + 2, []),
        (RIGHT / 100, []),
        (RIGHT * np.nan, []),
        (RIGHT[0], []),
    ],
)
def test_each_precision_allows_its_own_error(found, passes_for):
    precisions = "float32", "float16", "bfloat16", "int8"
    assert [each for each in precisions if not differing([({"y": found}, {"y": RIGHT})], each)] == passes_for


def test_in_int8_a_lone_logit_near_zero_is_judged_by_the_size_of_the_others():
    calls = [
        ({"y": np.array([found])}, {"y": np.array([right])}) for found, right in [(-0.01, 0.01), (8.1, 8)]
    ]
    assert differing(calls, "int8") is None
