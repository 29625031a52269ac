"""Reads the manual's pages and code blocks, for the tests that check or run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def page(name, section=None):
    """Return the text of a page, or of one of its `##` sections."""
    text = (ROOT / name).read_text()
    return text.split(f"\n## {section}\n")[1].partition("\n## ")[0] if section else text


def fenced(text):
    """Return the language and the code of each fenced block."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)


def blocks(language):
    """Return the code blocks of docs/custom.md that are in this language."""
    return [code for each, code in fenced(page("docs/custom.md")) if each == language]


def write_first_model(folder):
    """Write the two files of the first example in docs/custom.md."""
    (folder / "model.py").write_text(blocks("python")[0])
    (folder / "triple.yaml").write_text(blocks("yaml")[0])
