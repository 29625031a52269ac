"""Tests the YAML parser on files as people save them, at its limits, and with seeded fuzzing."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard.errors import SetupError
from batchyard.local.documents import from_yaml
from batchyard.local.file_scanner import FileScanner
from batchyard.local.yaml_loader import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from batchyard.local.yaml_parser import parse
from tests.local.declared import config_map, model, secret
from tests.tasks.capped import capped

POOL = (Path(__file__).parents[2] / "examples/pool.yaml").read_text()
DOCUMENTS = list(yaml.safe_load_all(POOL))


@pytest.fixture(params=[True, False], ids=["libyaml", "python"])
def either_parser(request, monkeypatch):
    monkeypatch.setattr(yaml, "__with_libyaml__", request.param)


def declared(content):
    return from_yaml(content.encode() if isinstance(content, str) else content, Path(), None)


def listed(items, kind="List"):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"resourceVersion": ""}, "items": items}


FORMS = {
    **{each: POOL.encode(each) for each in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "UTF-16 BE with a mark": f"\ufeff{POOL}".encode("utf-16-be"),
    "Windows lines": POOL.replace("\n", "\r\n"),
    "old Mac lines": POOL.replace("\n", "\r"),
    "joined files with marks": POOL.replace("---\n", "\ufeff---\n\ufeff"),
    "joined UTF-16 files": b"".join(f"---\r\n{each}".encode("utf-16") for each in POOL.split("---\n")),
    "empty documents": "---\n"
    + POOL.replace("---\n", "...\n--- # next\n# nothing\n---\nnull\n---\n")
    + "---",
    "odd characters in comments": POOL.replace("# ", "#\t\u00a0\u201cé\u201d "),
    "a List": yaml.safe_dump(listed(DOCUMENTS)),
    "a List of Lists": yaml.safe_dump(listed([DOCUMENTS[0], listed(DOCUMENTS[1:], "InferenceModelList")])),
    "JSON with tabs": json.dumps(listed(DOCUMENTS) | {"note": "😀"}, indent="\t"),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_every_form_declares_what_the_clean_one_does(content, either_parser):
    assert declared(content) == declared(POOL) != []


def test_merges_may_be_overridden_and_merged_again(either_parser):
    text = b"a: {deep: {x: &x {<<: &y {one: 1, two: 1}, two: 2}}}\nb: {<<: *x, three: 3}\nc: *y"
    (found,) = parse(text)
    assert (found["b"], found["c"]) == ({"one": 1, "two": 2, "three": 3}, {"one": 1, "two": 1})


SCALARS = {
    **{"no": False, "NO": False, "off": False, "Yes": True, "'no'": "no", "nO": "nO", "n": "n", "~": None},
    **{
        "1.10": 1.1,
        "1e-3": 0.001,
        "1E3": 1000.0,
        "1.5e3": 1500.0,
        "010": 8,
        "0o10": 8,
        "0x10": 16,
        "1_000": 1000,
    },
    **{"12:30": "12:30", "2026-03-01": "2026-03-01", "=": "=", "1234e56": "1234e56"},
    **{"{on: 1, 2: 1}": {"true": 1, "2": 1}, "'\u201ca\u201d'": "\u201ca\u201d", "it\u2019s": "it\u2019s"},
    "10\u00a0km": "10\u00a0km",
}


@pytest.mark.parametrize(("written", "value"), SCALARS.items(), ids=ascii)
def test_unquoted_words_and_numbers_have_these_meanings(written, value, either_parser):
    assert parse(f"parameters:\n  key: {written}".encode()) == [{"parameters": {"key": value}}]
    assert parse(f"examples:\n- expect: {written}".encode()) == [{"examples": [{"expect": value}]}]


def test_a_field_that_takes_text_keeps_what_looks_like_a_number(either_parser):
    text = b"parameters: {}\nrevision: 2e5\ndata: {options: 1e-5, mask: 0o22}"
    assert parse(text) == [{"parameters": {}, "revision": "2e5", "data": {"options": "1e-5", "mask": "0o22"}}]


SUSPICIOUS = {
    "a:\n\u00a0\u00a0b: 1": "non-breaking",
    "a:\n  b:\u00a02": "non-breaking",
    "a:\n  -\u00a0b": "non-breaking",
    "a: 1\nb: c\u200b": "invisible space",
    "a: 1\nb: [\u201cc\u201d]": "curly quotes",
}


@pytest.mark.parametrize(("content", "cause"), SUSPICIOUS.items(), ids=ascii)
def test_what_a_web_page_leaves_in_a_value_is_kept_with_a_warning(content, cause, either_parser):
    warnings = []
    assert parse(content.encode(), warnings.append) == [yaml.safe_load(content)]
    assert [(each.startswith("line 2 has"), cause in each) for each in warnings] == [(True, True)]


MISTAKES = {
    "tab": ("a:\n\tb: 1", "line 2: .*a tab: indent with spaces"),
    "non-breaking after a colon": ("a: 1\nb:\u00a02\nc: 3", "line [23]: .*non-breaking"),
    "non-breaking blank line": ("a: 'b'\n\u00a0\nc: 1", "line [23]: .*non-breaking"),
    "curly quotes around a colon": ("a: 1\nb: \u201cquery: c\u201d", "line 2: .*curly quotes"),
    "joined without dashes": ("apiVersion: v1\napiVersion: v1", "line 2: .*--- between resources"),
    "Latin-1": ("a: 1\n# café\n".encode("latin-1"), "from line 2: save it as UTF-8"),
    "control character": ("a: 1\nb: \x1b[0m", "line 2 has the character U.001B"),
    "a fence": ("```yaml\na: 1\n```", "line 1: .*Markdown fence"),
    "a template": ("a: 1\nb: {{ .Values.b }}", "line 2: .*render it first"),
    "an alias in itself": ("a: &a\n  - *a", "line 2: .*inside what it refers to"),
    "a wrong tag": ("a: !!bool hunter2", "line 1: not valid YAML: this is no bool$"),
    "no such character": ('a: "\\UFFFFFFFF"', "an escape stands for no character"),
    "items that are no list": ("kind: List\nitems: 3", "the items of a List must be a list"),
    "no such user": (json.dumps(model("a", source="file://~no-such-user/x")), "not a usable path"),
    "Norway": (
        yaml.safe_dump(model("a", revision="@")).replace("'@'", "no"),
        "spec.revision.*(quotes|text|string)",
    ),
}


@pytest.mark.parametrize(("content", "message"), MISTAKES.values(), ids=MISTAKES)
def test_what_is_ambiguous_is_refused_with_its_cause(content, message, either_parser):
    with pytest.raises(SetupError, match=message):
        declared(content)


@pytest.fixture(scope="module")
def read():
    with capped("from batchyard.local.yaml_parser import parse", "len(parse(sent))") as run:
        yield run


def laughs(levels, merged=False):
    """Return a "billion laughs" document that expands to ten to the power of `levels` values."""
    form = "{{<<: [{}]}}" if merged else "[{}]"
    lines = (f"- &a{at + 1} " + form.format(",".join([f"*a{at}"] * 10)) for at in range(levels))
    return "\n".join(["- &a0 {a: b}" if merged else "- &a0 ha", *lines])


def repeated(size):
    return f"- &a {'a' * 1024}\n" + "- *a\n" * (size // 1024 - 1)


def rows(count):
    """Return a document of `count` values, of which a tenth are written out and the rest are aliases."""
    return f"- &a [{'a,' * (count // 10 - 2)}]\n" + "- *a\n" * 9


def chained(depth):
    return "\n".join(["- &a0 a", *(f"- &a{at + 1} [*a{at}]" for at in range(depth - 2))])


LIMITS = {
    "bytes": (lambda size: "a" * size, MAX_BYTES, "more than 16 MiB: split it"),
    "depth": (lambda depth: "[" * depth + "]" * depth, MAX_DEPTH, "nested more than 100 deep"),
    "depth by aliases": (chained, MAX_DEPTH, "nested more than 100 deep"),
    "text by aliases": (repeated, MAX_BYTES, "more than 16 MiB, with any aliases"),
    "values": (rows, MAX_VALUES, "more than 500,000 values"),
    "laughs": (lambda count: laughs(len(str(count)) - 1), MAX_VALUES, "more than 500,000 values"),
    "merges": (lambda count: laughs(len(str(count)) - 1, True), MAX_VALUES, "more than 500,000 values"),
}


@pytest.mark.parametrize(("make", "limit", "message"), LIMITS.values(), ids=LIMITS)
def test_a_limit_admits_what_is_just_below_and_cheaply_refuses_ten_times_as_much(read, make, limit, message):
    assert read(make(limit).encode(), megabytes=250, seconds=30) == "1"
    assert message in read(make(limit * 10).encode(), megabytes=250, seconds=15)


def test_a_huge_file_is_not_read_to_its_end(tmp_path):
    with (tmp_path / "a.yaml").open("wb") as file:
        file.truncate(MAX_BYTES * 10)
    (content,) = FileScanner([tmp_path]).read().values()
    assert len(content) == MAX_BYTES + 1


seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
PIECES = [
    *"\n\r\t :-,[]{}#?|>'\"%=~\0\x85\u00a0\u201c\ufeff",
    *(
        "---\n",
        "&a ",
        "*a",
        "<<: ",
        "? ",
        "0x",
        "1e999",
        ".nan",
        "0b_",
        "\\U",
        "\\ud83d",
        "%YAML 1.",
        "9" * 5000,
    ),
    *(
        f"!!{tag} "
        for tag in ["int", "float", "bool", "str", "binary", "set", "omap", "timestamp", "map", "seq"]
    ),
]


def assert_declared_or_refused(content):
    try:
        assert all(each.name is not None for each in declared(content))
    except SetupError as error:
        assert str(error)


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join), st.integers(0, len(POOL)), st.binary())
def test_any_text_is_read_or_refused(text, at, junk):
    for content in (text, f"key: {text}", POOL[:at] + text + POOL[at:], junk):
        assert_declared_or_refused(content)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.none() | st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


@seeded
@given(st.data(), VALUES | st.sampled_from(["file://\0", "pvc://a/\0", "file://~nobody-here", "List"]))
def test_a_document_with_any_value_in_any_place_is_read_or_refused(data, value):
    pool = {"env": [{"name": "A", "value": "b"}], "cache": {"maxMemory": "1Gi"}, "infer": {"gpus": 0}}
    items = [
        model("a", aliases=["b"], parameters={"c": 1}, batching={"maxSize": 2}, dedicatedPool=pool),
        config_map("b", data={"a": "b"}),
        secret("c", data={"a": "YQ=="}),
    ]
    document = listed(items)
    spots = list(places(document))
    parent, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    parent[key] = value
    assert_declared_or_refused(yaml.safe_dump(document, sort_keys=False))
