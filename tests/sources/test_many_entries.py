"""A store with many entries does not measure all of them for each download, and still keeps its limit."""

from batchyard.sources import store
from batchyard.sources.local_files import folder_size
from batchyard.sources.store import DiskStore


def add(disk, number, size=10):
    entry = disk.downloads / f"{number:024x}"
    hold = disk.hold(entry)
    with disk.writing(entry) as draft:
        disk.reserve(entry, size, "the entry")
        (draft / "file").write_bytes(bytes(size))
        draft.rename(entry)
    hold.close()


def test_each_download_measures_a_bounded_number_of_entries(tmp_path, monkeypatch):
    measured, measure = [], store._measure_entry
    monkeypatch.setattr(store, "_measure_entry", lambda folder: measured.append(folder) or measure(folder))
    for number in range(400):
        add(DiskStore(tmp_path), number)
    assert len(measured) < 15 * 400


def test_the_limit_holds_between_measurements(tmp_path):
    disk = DiskStore(tmp_path, 1000)
    for number in range(110):
        add(disk, number, 300 if number == 90 else 10)
        assert sum(folder_size(each) for each in disk.downloads.iterdir()) <= 1000


def test_downloads_that_the_total_misses_barely_take_the_store_past_its_limit(tmp_path):
    disk = DiskStore(tmp_path, 64_000)
    for number in range(100):
        add(disk, number)
    for number in range(100, 110):
        (uncounted := disk.downloads / f"{1000 + number:024x}").mkdir()  # As release 0.1.0 would fill it.
        (uncounted / "file").write_bytes(bytes(max(64_000 - folder_size(disk.downloads), 0)))
        add(disk, number, 400)
        assert sum(map(folder_size, disk.downloads.iterdir())) <= 65_000
