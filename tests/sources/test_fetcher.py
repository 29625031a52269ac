"""Tests local folders, ConfigMaps, and the choice of files for each kind of reader."""

import pytest

from batchyard.errors import LoadError
from batchyard.sources.file_filter import FileFilter, select_files
from tests.sources.helpers import BERT, fetch, fetched_files, resolve, write

CONFIG_MAP = "configmap://code@0123456789ab"


def gone(source):
    raise LoadError(f"{source} is gone")


def test_folders_are_used_in_place(tmp_path, settings):
    folder = write(tmp_path / "claim" / "model", {"config.json": BERT})
    settings = settings.model_copy(update={"claims_dir": tmp_path})
    for source in ("pvc://claim/model", f"file://{folder}"):
        assert resolve(source, settings, custom=None).source == source
        assert fetch(source, settings, custom=None).path == folder
    assert not settings.cache_dir.exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("file://{}/absent", "does not exist"),
        ("file://{}/file", "is not a folder"),
        ("file://{}/empty", "is empty"),
        ("pvc://claim/model", "is not mounted"),
    ],
)
def test_a_folder_that_is_not_there_is_told_why(source, message, tmp_path, settings):
    (tmp_path / "file").touch()
    (tmp_path / "empty").mkdir()
    with pytest.raises(LoadError, match=message):
        resolve(source.format(tmp_path), settings)


def test_a_config_map_is_written_once_and_outlives_its_copy_in_redis(settings):
    files = {"model.py": b"code", "table.bin": b"\0\1"}
    assert resolve(CONFIG_MAP, settings, lambda _: files).source == CONFIG_MAP
    assert fetched_files(CONFIG_MAP, settings, lambda _: files, weights=False) == files
    assert fetched_files(CONFIG_MAP, settings, gone) == files
    assert resolve(CONFIG_MAP, settings, gone).source == CONFIG_MAP
    with pytest.raises(LoadError, match="is gone"):
        fetch("configmap://code@another", settings, gone)


@pytest.mark.parametrize("name", ["../out", "{}/out", "..", "", "a\0", "x" * 256])
def test_a_config_map_writes_nothing_outside_its_folder(name, settings, tmp_path):
    for step in (resolve, fetch):
        with pytest.raises(LoadError, match="cannot be a file's name"):
            step(CONFIG_MAP, settings, lambda _: {name.format(tmp_path): b"x"})
    assert not list(tmp_path.rglob("out"))


def test_a_folder_of_downloads_that_cannot_be_written_is_named(settings):
    settings.cache_dir.write_text("a file, not a folder")
    with pytest.raises(LoadError, match=f"cannot be stored: {settings.cache_dir} must be writable"):
        fetch(CONFIG_MAP, settings, lambda _: {"model.py": b""})


def test_each_reader_gets_only_the_files_that_it_can_use():
    small = ["config.json", "spiece.model", "1_Pooling/config.json"]
    weights = ["model.safetensors", "2_Dense/pytorch_model.bin"]
    extras = ["README.md", "modeling.py"]
    other_weights = [
        "pytorch_model.bin",
        "model.fp16.safetensors",
        "tf_model.h5",
        "2_Dense/training_args.bin",
    ]
    files = [
        *small,
        *extras,
        *weights,
        *other_weights,
        "checkpoint-500/model.safetensors",
        "onnx/config.json",
    ]
    assert select_files(files, FileFilter("built-in", weights=False)) == small
    assert select_files(files, FileFilter("built-in", weights=True)) == small + weights
    assert select_files(files, FileFilter("remote-code", weights=True)) == small + extras + weights
    assert select_files(files, FileFilter("custom", weights=False)) == [*small, *extras, "onnx/config.json"]
    assert select_files(files, FileFilter("custom", weights=True)) == files
