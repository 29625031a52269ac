"""The manual's pages, as tests read them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def page(name, section=None):
    """The text of a page, or of one of its `##` sections."""
    text = (ROOT / name).read_text()
    return text.split(f"\n## {section}\n")[1].partition("\n## ")[0] if section else text


def fenced(text):
    """Each block of code, with its language."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", text, re.DOTALL | re.MULTILINE)


def blocks(language):
    """Those of docs/custom.md."""
    return [code for each, code in fenced(page("docs/custom.md")) if each == language]


def write_first_model(folder):
    (folder / "model.py").write_text(blocks("python")[0])
    (folder / "triple.yaml").write_text(blocks("yaml")[0])
