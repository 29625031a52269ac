"""Recognises characters that get into a YAML file by mistake, most often when pasted from a web page."""

import re

import yaml

_ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u2060\u3000\ufeff]"
_PASTED_SPACE = re.compile(rf"^-?{_ODD_SPACE}|^[\w./-]+:{_ODD_SPACE}|{_ODD_SPACE}(?:#|$)")
_CURLY = "\u2018\u2019\u201c\u201d\u201e"
_PASTED_QUOTES = re.compile(f"[{_CURLY}][^{_CURLY}]*[{_CURLY}]")
_SPACE_ADVICE = "a non-breaking or invisible space, as web pages have: type a plain space in its place"
_QUOTE_ADVICE = (
    "curly quotes, which YAML takes as part of the text: use straight ones, in their place or around"
)
_LIKELY_CAUSES = {
    re.compile(r"^ *\t"): "a tab: indent with spaces",
    re.compile(_ODD_SPACE): _SPACE_ADVICE,
    re.compile(f"[{_CURLY}]"): _QUOTE_ADVICE,
    re.compile(r"^```"): "a Markdown fence: remove it",
    re.compile(r"\{\{"): "a template's braces: render it first",
}


def likely_cause(text: str, error: yaml.MarkedYAMLError) -> str:
    """Return a hint to append to a syntax error, or "". The cause is often on the line before the error."""
    lines = text.split("\n")
    at = error.problem_mark.line if error.problem_mark else 0
    for number in (at, error.context_mark.line if error.context_mark else at, at - 1):
        for pattern, cause in _LIKELY_CAUSES.items():
            if 0 <= number < len(lines) and pattern.search(lines[number]):
                return f" (line {number + 1} has {cause})"
    return ""


def paste_warning(text: str) -> str | None:
    """Return a warning for an unquoted value that parses, but probably not as it looks on the screen."""
    if _PASTED_SPACE.search(text):
        return _SPACE_ADVICE
    return _QUOTE_ADVICE if _PASTED_QUOTES.fullmatch(text) else None
