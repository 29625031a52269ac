"""Reads and writes the fixtures of one release."""

import json
from pathlib import Path

import yaml

from tests.compatibility import facts

RELEASES = Path(__file__).parent / "releases"


class Release:
    """The folder of one release: `inputs` is what it was given, and `recorded` is what it made of that."""

    def __init__(self, version):
        self.version = version
        self.inputs, self.recorded = RELEASES / version / "inputs", RELEASES / version / "recorded"
        self.downloads = self.recorded / "downloads.tar.gz"

    @classmethod
    def all(cls):
        """Return every release, the oldest first."""
        versions = [folder.name for folder in RELEASES.iterdir() if folder.is_dir()]
        return [cls(each) for each in sorted(versions, key=lambda name: list(map(int, name.split("."))))]

    def input(self, name):
        return yaml.safe_load((self.inputs / name).read_text())

    def resources(self, name):
        return list(yaml.safe_load_all((self.inputs / name).read_text()))

    def model_files(self):
        return {file.name: file.read_bytes() for file in (self.inputs / "model").glob("*.py")}

    def load(self, name):
        return json.loads((self.recorded / f"{name}.json").read_text())

    def save(self, name, mapping):
        """Write one entry a line, so that a diff shows which entries have changed."""
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(mapping.items())]
        (self.recorded / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

    def assert_kept(self, name, current):
        """Fail unless `current` has every fact that was recorded under this name."""
        recorded = self.load(name)
        assert recorded, f"nothing was recorded in {name}.json"
        broken = facts.broken(recorded, current)
        assert not broken, "\n".join([f"This breaks the {name} of release {self.version}:", *broken])
