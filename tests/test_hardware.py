"""The CPU and memory limits, read from the files of both cgroup versions."""

import os

import psutil
import pytest

from batchyard.system.hardware import (
    has_int8_dot_product,
    has_x86_bfloat16,
    memory_kills,
    usable_cpus,
    usable_memory,
)


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "250000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_threads_follow_the_containers_limit(files, cpus, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == cpus


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_memory_follows_the_containers_limit(name, tmp_path):
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text("max\n")
    assert usable_memory(tmp_path) == psutil.virtual_memory().total
    (tmp_path / name).write_text("1048576\n")
    assert usable_memory(tmp_path) == 2**20


@pytest.mark.parametrize(
    ("file", "text", "count"),
    [
        ("memory.events", "oom 9\noom_kill 2\noom_group_kill 1\n", 2),
        ("memory/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n", 3),
        ("other", "", 0),
    ],
)
def test_kills_for_memory_are_counted_in_either_cgroup_version(tmp_path, file, text, count):
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text(text)
    assert memory_kills(tmp_path) == count


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("model name\t: AMD EPYC\nflags\t\t: fpu avx512f avx512_bf16 clzero\n", True),
        ("flags\t\t: fpu amx_bf16\n", True),
        ("flags\t\t: fpu avx2 avx512f\n", False),
        ("Features\t: fp asimd bf16\n", False),
        (None, False),
    ],
)
def test_bfloat16_is_found_among_an_x86_cpus_flags(tmp_path, cpuinfo, expected):
    if cpuinfo:
        (tmp_path / "cpuinfo").write_text(cpuinfo)
    assert has_x86_bfloat16(tmp_path / "cpuinfo") is expected


@pytest.mark.parametrize(
    ("cpuinfo", "expected"),
    [
        ("model name\t: AMD EPYC\nflags\t\t: fpu avx512f avx512_vnni clzero\n", True),
        ("flags\t\t: fpu avx2 avx_vnni\n", True),
        ("flags\t\t: fpu avx2 avx512f\n", False),
        ("processor\t: 0\nFeatures\t: fp asimd asimddp\n", True),
        ("Features\t: fp asimd\n", False),
        (None, False),
    ],
)
def test_the_int8_dot_product_is_found_on_x86_and_on_arm(tmp_path, cpuinfo, expected):
    if cpuinfo:
        (tmp_path / "cpuinfo").write_text(cpuinfo)
    assert has_int8_dot_product(tmp_path / "cpuinfo") is expected
