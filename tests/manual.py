"""The code blocks of docs/custom.md, which tests use as a reader would."""

import re
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs/custom.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def write_first_model(folder):
    (folder / "model.py").write_text(blocks("python")[0])
    (folder / "triple.yaml").write_text(blocks("yaml")[0])
