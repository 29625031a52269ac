"""How much of a GPU's memory the model cache may use. The GPU is faked."""

import math
from types import SimpleNamespace

import pytest
import torch

from batchyard.infer import device
from batchyard.policy.cache_entries import CacheLimits
from batchyard.settings import Settings

SHARED_POOL, OWN_POOL = SimpleNamespace(has_several_models=True), SimpleNamespace(has_several_models=False)


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimpleNamespace(free=8000, reserved=2000)
    monkeypatch.setattr(device, "choose_device", lambda *_: "cuda")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (gpu.free, 24_000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: gpu.reserved)
    return gpu


def test_a_shared_pool_gets_70_percent_of_what_other_processes_leave_each_time_it_asks(gpu):
    limits = device.cache_limits(Settings(max_models=3))
    assert limits(SHARED_POOL) == CacheLimits(3, 7000)
    gpu.free, gpu.reserved = 5000, 5000  # This process has loaded a model.
    assert limits(SHARED_POOL) == CacheLimits(3, 7000)
    gpu.free = 0  # Another process has taken the rest.
    assert limits(SHARED_POOL) == CacheLimits(3, 3500)


def test_a_stated_limit_and_a_model_with_its_own_pool_are_not_measured(gpu):
    assert device.cache_limits(Settings(max_memory=100))(SHARED_POOL) == CacheLimits(math.inf, 100)
    assert device.cache_limits(Settings())(OWN_POOL) == CacheLimits(math.inf, math.inf)


def test_a_gpu_that_has_failed_leaves_the_stated_limits(gpu, monkeypatch):
    def fail():
        raise RuntimeError("CUDA error: unspecified launch failure")

    monkeypatch.setattr(torch.cuda, "mem_get_info", fail)
    assert device.cache_limits(Settings(max_models=3))(SHARED_POOL) == CacheLimits(3, math.inf)
