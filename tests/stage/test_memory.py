import mmap

import numpy as np
import pytest
import torch

from batchyard.stage.models import memory


@pytest.mark.parametrize("allocate", [np.empty, torch.empty, bytearray])
def test_each_librarys_way_to_run_out_is_known_even_when_wrapped(allocate):
    with pytest.raises(ValueError, match="wrapped") as caught:
        try:
            allocate(2**55)
        except Exception as error:
            raise ValueError("wrapped") from error
    assert memory.is_out_of_memory(caught.value)
    assert not memory.is_out_of_memory(ValueError("wrapped"))


def test_weights_that_are_mapped_and_not_read_count(tmp_path):
    with (tmp_path / "weights").open("wb+") as file:
        file.truncate(2**30)
        before = memory.in_use("cpu")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
            assert memory.in_use("cpu") - before == pytest.approx(2**30, rel=0.05)
