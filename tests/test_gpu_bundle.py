"""The GPU check can run with only what its bundle brings and what it expects of the host."""

import subprocess
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import pytest

from benchmarks.cuda import bundle
from benchmarks.paths import ROOT
from tests.checkpoints import WORDS, tiny_encoder
from tests.stacks import resource, save, serving


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Return the interpreter of a new environment, which has links to those packages and to no others."""
    folder = tmp_path_factory.mktemp("bundle")
    venv.create(folder, symlinks=True)
    packages = bundle.bundled_packages() | bundle.with_dependencies(bundle.ON_THE_HOST)
    names = {file.parts[0] for package in packages for file in metadata.files(package)}
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for name in names - {"..", "__pycache__"}:
        (site / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    return folder / "bin" / "python"


def run(python, code):
    return subprocess.run([python, "-c", code], cwd=ROOT, capture_output=True, text=True)


def test_the_check_and_its_references_can_be_imported(python):
    assert "No module named 'boto3'" in run(python, "import boto3").stderr
    imported = run(python, "import benchmarks.cuda.__main__, peft, sentence_transformers")
    assert imported.returncode == 0, imported.stderr


def test_the_stack_serves_a_checkpoint(python, tmp_path):
    program = tmp_path / "batchyard"
    program.write_text(f'#!/bin/sh\nexec "{python}" -m batchyard "$@"\n')
    program.chmod(0o755)
    model = resource("bert", source=f"file://{tiny_encoder(tmp_path / 'bert')}", engine="torch")
    with serving(save(tmp_path / "bert.yaml", model), program=program) as stack:
        assert len(stack.answer(WORDS[0], "bert")) == 16
