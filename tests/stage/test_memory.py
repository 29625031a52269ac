"""How memory is measured, and how running out of it is recognised."""

import mmap

import numpy as np
import pytest
import torch

from batchyard.stage.models import memory


@pytest.mark.parametrize("allocate", [np.empty, torch.empty, bytearray])
def test_each_librarys_out_of_memory_error_is_recognised_even_when_wrapped(allocate):
    with pytest.raises(ValueError, match="wrapped") as caught:
        try:
            allocate(2**55)
        except Exception as error:
            raise ValueError("wrapped") from error
    assert memory.is_out_of_memory(caught.value)
    assert not memory.is_out_of_memory(ValueError("wrapped"))


def test_a_failed_cublas_allocation_counts_as_out_of_memory():
    message = "CUDA error: CUBLAS_STATUS_{} when calling `cublasCreate(handle)`"
    assert memory.is_out_of_memory(RuntimeError(message.format("ALLOC_FAILED")))
    assert not memory.is_out_of_memory(RuntimeError(message.format("INVALID_VALUE")))


def test_mapped_weights_count_even_before_they_are_read(tmp_path):
    with (tmp_path / "weights").open("wb+") as file:
        file.truncate(2**30)
        before = memory.in_use("cpu")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
            assert memory.in_use("cpu") - before == pytest.approx(2**30, rel=0.05)
