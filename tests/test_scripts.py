"""`scripts/install-torch` asks pip for the right build. Stand-ins replace pip and `uname`."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TORCH = re.search(r"^torch==\S+", (ROOT / "requirements.lock").read_text(), re.MULTILINE)[0]
PIP_INSTALL = "-m pip install --quiet --no-deps"


@pytest.fixture
def install_torch(tmp_path):
    def run(build, system="Linux", pip_works="true"):
        """Return the script's exit code, and the arguments of each call to Python."""
        calls = tmp_path / "calls"
        for name, body in {
            "python": f'echo "$*" >>"{calls}"; {pip_works}',
            "uname": f"echo {system}",
        }.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run([ROOT / "scripts/install-torch", tmp_path / "python", build], env=env)
        return done.returncode, calls.read_text().splitlines()

    return run


@pytest.mark.parametrize(("build", "suffix"), [("cpu", "+cpu"), ("cuda", ""), ("cuda12", "+cu126")])
def test_each_choice_installs_its_build_of_the_locked_version(install_torch, build, suffix):
    assert install_torch(build) == (0, [f"{PIP_INSTALL} {TORCH}{suffix}"])


@pytest.mark.parametrize(("build", "label"), [("cpu", "cpu"), ("cuda12", "cu126")])
def test_a_build_that_pip_cannot_find_is_taken_from_pytorchs_index(install_torch, build, label):
    first = f"{PIP_INSTALL} {TORCH}+{label}"
    second = f"{first} --index-url https://download.pytorch.org/whl/{label}"
    assert install_torch(build, pip_works='echo "$*" | grep -q index-url') == (0, [first, second])


@pytest.mark.parametrize("build", ["cpu", "cuda", "cuda12"])
def test_other_systems_have_only_one_build(install_torch, build):
    assert install_torch(build, system="Darwin") == (0, [f"{PIP_INSTALL} {TORCH}"])


@pytest.mark.parametrize("build", ["cpu", "cuda", "cuda12"])
def test_the_script_fails_when_pip_does(install_torch, build):
    assert install_torch(build, pip_works="false")[0] != 0
