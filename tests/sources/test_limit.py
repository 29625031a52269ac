"""Tests the limit on the size of the downloads folder."""

import errno
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchyard.errors import LoadError
from batchyard.sources import store
from batchyard.sources.eviction import StoreEntry, choose_evictions
from tests.sources.helpers import contents, fetch, write

KIB = 1024
ENGINE = "0" * 24


@pytest.fixture
def settings(settings):
    return settings.model_copy(update={"max_downloads": 3 * KIB})


def hold(name, settings, size=KIB):
    return fetch(f"configmap://{name}@1", settings, lambda _: {name: bytes(size)})


def use(names, settings):
    for name in names:
        hold(name, settings).release()


def stored_names(settings):
    return "".join(sorted(file.name for file in settings.cache_dir.glob("downloads/*/?")))


def backdate_uses(settings):
    """Make every use so far older than the next one, however coarse the file system's clock is."""
    for file in settings.cache_dir.rglob("*.hold"):
        os.utime(file, (0, file.stat().st_mtime - 10))


def test_the_least_recently_used_goes_and_leaves_nothing(settings):
    for name in "abcad":
        use(name, settings)
        backdate_uses(settings)
    assert stored_names(settings) == "acd"
    assert not list(settings.cache_dir.glob("downloads/configmap-b-*"))


def test_files_stay_until_every_holder_has_released_them(settings):
    first, second = hold("a", settings), hold("a", settings)
    first.release()
    first.release()
    use("bcde", settings)
    assert "a" in stored_names(settings)
    second.release()
    hold("f", settings, 3 * KIB).release()
    assert stored_names(settings) == "f"


def test_what_cannot_fit_is_refused_with_both_figures_and_deletes_nothing(settings):
    held = hold("a", settings)
    use("b", settings)
    with pytest.raises(LoadError, match=r"needs 2\.5 KiB, but downloads are limited to 3 KiB, .* hold 1 KiB"):
        hold("c", settings, 2560)
    assert stored_names(settings) == "ab"
    held.release()


def test_another_process_holds_its_files_and_its_reservation_until_it_dies(settings):
    script = """
import sys
from pathlib import Path
from batchyard.sources.store import DiskStore
store, used = DiskStore(Path(sys.argv[1])), Path(sys.argv[2])
holds = store.hold(used), store.hold(coming := store.downloads / ("1" * 24))
with store.writing(coming) as draft:
    store.reserve(coming, 2048, "it")
    (draft / "part").write_bytes(bytes(100))
    print(flush=True)
    input()
"""
    (fetched := hold("a", settings)).release()
    command = [sys.executable, "-c", script, settings.cache_dir, fetched.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(LoadError, match="in use hold 3 KiB"):
            hold("b", settings)
        other.kill()
    use("b", settings)
    assert stored_names(settings) == "ab"
    assert not list(settings.cache_dir.rglob("*.draft"))


def test_engines_count_and_go_too_but_other_programs_files_do_not(settings):
    foreign = {"downloads/photos/cat.png": bytes(9 * KIB), "engines/notes.lock": b"mine"}
    write(settings.cache_dir, foreign | {f"engines/{ENGINE}/text/graph.onnx": bytes(2 * KIB)})
    use("a", settings)
    assert (settings.cache_dir / "engines" / ENGINE).exists()
    use("b", settings)
    assert not (settings.cache_dir / "engines" / ENGINE).exists()
    assert stored_names(settings) == "ab"
    assert foreign.items() <= contents(settings.cache_dir).items()


def test_a_read_only_folder_still_serves_what_it_has(settings, monkeypatch):
    def refuse(path, how):  # File permissions would not stop root.
        raise OSError(errno.EROFS, "Read-only file system")

    use("a", settings)
    monkeypatch.setattr(store, "lock", refuse)
    fetched = hold("a", settings)
    assert contents(fetched.path) == {"a": bytes(KIB)}
    fetched.release()


def test_a_draft_that_is_published_while_it_is_measured_counts_once(settings, monkeypatch):
    def measure_then_publish(folder):
        size = folder_size(folder)
        if folder == draft:
            store.publish(draft)
        return size

    disk, folder_size = store.DiskStore(settings.cache_dir, 3 * KIB), store.folder_size
    use("a", settings)
    with closing(disk.hold(coming := disk.downloads / ("1" * 24))), disk.writing(coming) as draft:
        (draft / "weights").write_bytes(bytes(KIB))
        monkeypatch.setattr(store, "folder_size", measure_then_publish)
        use("b", settings)
    assert coming.exists()
    assert stored_names(settings) == "ab"


def test_under_contention_every_holder_sees_whole_files_and_the_limit_holds(settings):
    def churn(seed):
        for name in random.Random(seed).choices("abcdef", k=40):
            fetched = hold(name, settings)
            assert contents(fetched.path) == {name: bytes(KIB)}
            fetched.release()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))
    assert len(stored_names(settings)) == 3


ENTRIES = st.lists(
    st.builds(StoreEntry, st.uuids().map(str), st.integers(1, 50), st.integers(0, 9), st.booleans())
)


@given(ENTRIES, st.integers(0, 100), st.integers(1, 200))
def test_just_enough_of_the_oldest_go_and_never_one_that_is_held(entries, size, limit):
    if sum(entry.size for entry in entries if entry.held) + size > limit:
        with pytest.raises(LoadError, match="BATCHYARD_MAX_DOWNLOADS"):
            choose_evictions(entries, "it", size, limit, capacity=10_000)
        return
    victims = choose_evictions(entries, "it", size, limit, capacity=10_000)
    staying = [entry for entry in entries if entry not in victims]
    total = sum(entry.size for entry in staying) + size
    assert total <= limit
    assert not victims or total + victims[-1].size > limit
    assert not any(victim.held for victim in victims)
    assert all(each.held or each.used_at >= victim.used_at for each in staying for victim in victims)


def test_with_no_limit_half_the_disk_is_kept_free_unless_it_is_needed():
    old, new = StoreEntry(Path("old"), 20, 1, held=False), StoreEntry(Path("new"), 20, 2, held=False)
    assert choose_evictions([new, old], "it", 10, None, capacity=100) == []
    assert choose_evictions([new, old], "it", 11, None, capacity=100) == [old]
    assert choose_evictions([new, old], "it", 100, None, capacity=100) == [old, new]
    with pytest.raises(LoadError, match="needs 101 B, but the disk has 100 B"):
        choose_evictions([new, old], "it", 101, None, capacity=100)
