"""The source keeps the rules about names that no linter checks."""

import ast
from collections import defaultdict
from pathlib import Path

import batchyard
from tests.conftest import LONGEST_FILES

ROOT = Path(__file__).parents[1]


def classes_by_name(*folders):
    """Return where each class is defined, whether it is public, private or nested."""
    found = defaultdict(list)
    for file in sorted(file for folder in folders for file in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                found[node.name.lstrip("_")].append(f"{file.relative_to(ROOT)}:{node.lineno}")
    return found


def test_no_two_classes_in_the_source_share_a_name():
    classes = classes_by_name("services", "operator")
    assert "Model" in classes
    assert {name: places for name, places in classes.items() if len(places) > 1} == {}


def test_the_files_that_are_started_first_exist():
    assert [name for name in LONGEST_FILES if not (ROOT / "tests" / name).exists()] == []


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
