"""Tests that the console's files are packaged."""

import zipfile
from pathlib import Path

from batchyard.gateway import console
from tests.test_install import wheel


def test_the_wheel_has_every_file_of_the_console(tmp_path):
    folder = Path(console.__file__).parent
    files = {path.relative_to(folder.parents[2]).as_posix() for path in folder.glob("static/**/*.*")}
    assert "batchyard/gateway/console/static/index.html" in files
    with zipfile.ZipFile(wheel(tmp_path)) as built:
        assert files <= set(built.namelist())
