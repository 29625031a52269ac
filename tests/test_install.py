"""The project as a user installs it: outside the checkout, with no extras named."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import batchyard
from tests.stacks import serving

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")


def run(*command, cwd=None):
    subprocess.run(list(map(str, command)), check=True, cwd=cwd)


def wheel(folder):
    run(UV, "build", "--quiet", "--python", sys.executable, "--out-dir", folder, ROOT)  # by way of the sdist
    return next(folder.glob("*.whl"))


def git_url(folder):
    for name in ("operator", "services"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Copy"]):
        run(*git, *arguments, cwd=folder)
    return f"git+file://{folder}"


@pytest.fixture
def venv(tmp_path):
    """A new environment with a copy of our torch. Without one it would download gigabytes for CUDA."""
    venv = tmp_path / "venv"
    run(UV, "venv", "--quiet", "--python", sys.executable, venv)
    torch = importlib.metadata.distribution("torch")
    target = Path(sysconfig.get_path("purelib", "venv", {"base": venv}))
    for top in {file.parts[0] for file in torch.files} - {"..", "__pycache__"}:
        shutil.copytree(torch.locate_file(top), target / top)
    yield venv
    shutil.rmtree(venv)


@pytest.mark.parametrize("package", [wheel, git_url])
def test_a_plain_install_serves_a_model_from_the_hub(package, venv, tmp_path):
    folder = tmp_path / "package"
    folder.mkdir()
    run(UV, "pip", "install", "-q", "--python", venv, "-c", ROOT / "requirements.lock", package(folder))
    operator = subprocess.run([venv / "bin/batchyard-operator"], capture_output=True, text=True)
    assert operator.stderr.startswith("batchyard-operator: install Batchyard with its operator extra")
    model = "sentence-transformers/all-MiniLM-L6-v2"
    with serving(f"hf://{model}", program=venv / "bin/batchyard", cwd=tmp_path) as stack:
        cat, kitten, tax = np.array(stack.answer(["a cat", "a kitten", "income tax"], model))
    assert cat.shape == (384,)
    assert cat @ kitten > 0.7 > 0.3 > cat @ tax


def test_the_public_names_are_these():
    assert batchyard.__all__ == [
        "Context",
        "FatalError",
        "InvalidInput",
        "Item",
        "Model",
        "Processor",
        "Request",
        "TensorSpec",
    ]
