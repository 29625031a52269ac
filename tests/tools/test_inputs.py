import os
from pathlib import Path

import pytest

from batchyard.errors import SetupError
from batchyard.tools.inputs import InputReader, RequestContent

LINES = '"héllo\u2028"\n\n{"a": 1}\n  \n[2]\n'


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(*arguments, form=None):
    found = {}
    for each in InputReader(arguments, form):
        try:
            found[each.name] = each.read()
        except SetupError as error:
            found[each.name] = error
    return found


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_lines_are_read_however_they_were_saved(encoding, ending):
    Path("a.jsonl").write_text(LINES, encoding, newline=ending)
    assert read("a.jsonl") == {"a.jsonl:1": "héllo\u2028", "a.jsonl:3": {"a": 1}, "a.jsonl:5": [2]}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{'a': 1}", "not valid JSON"),
        (b'"caf\xe9"', "save it as UTF-8"),
        (b"plain words", "--read-as lines"),
        (b"[", "--read-as json"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda each: repr(each[:12]),
)
def test_a_bad_line_is_named_and_spoils_no_other(line, cause):
    Path("a.jsonl").write_bytes(b"1\n%b\n\xef\xbb\xbf3" % line)
    first, fault, last = read("a.jsonl").values()
    assert (first, last) == (1, 3)
    assert str(fault).startswith("a.jsonl:2: ") and cause in str(fault)


def test_a_folder_gives_its_files_by_name_and_by_kind():
    Path("d/sub").mkdir(parents=True)
    for name, text in {"b.txt": "42\r\n", "a.JSON": "42", "sub/c.jpg": "{", ".DS_Store": "x"}.items():
        Path("d", name).write_text(text, newline="")
    Path("d/gone.png").symlink_to("nowhere")
    Path("d/sub/loop").symlink_to("..")
    found = read("d")
    assert list(found) == ["d/a.JSON", "d/b.txt", "d/gone.png", "d/sub/c.jpg"]
    assert "No such file" in str(found.pop("d/gone.png"))
    assert list(found.values()) == [42, "42", Path("d/sub/c.jpg")]


def test_an_argument_is_a_file_if_there_is_one_unless_it_is_quoted():
    Path("a.txt").write_text("x\ny")
    long = "word" * 2000
    assert list(read("a.txt", '"a.txt"', "and/or", "[1]", long).values()) == [
        "x\ny",
        "a.txt",
        "and/or",
        [1],
        long,
    ]
    texts = ["3/4.5", "see https://example.com/cat.jpg", "a good cat.jpg"]
    assert list(read(*texts, '{"file": "a/b.txt"}').values()) == [*texts, {"file": "a/b.txt"}]
    assert read("@a.txt") == {"a.txt": Path("a.txt")}
    assert read("a.txt", form="lines") == {"a.txt:1": "x", "a.txt:2": "y"}


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("cat.jpg", "cat.jpg: No such file"),
        ("data/texts.parquet", "texts.parquet: No such file"),
        ("my photos/cat.jpg", "cat.jpg: No such file"),
        ("reviews.xlsx", "reviews.xlsx: No such file"),
        ("photos/", "photos: No such file"),
        ("@cat", "cat: No such file"),
        ("empty", "holds no file"),
        ("{'a': 1}", "double quotes"),
        ("caf\udce9", "UTF-8"),
    ],
    ids=ascii,
)
def test_a_mistaken_argument_is_refused_before_anything_is_read(argument, message):
    Path("empty").mkdir()
    with pytest.raises(SetupError, match=message):
        InputReader(["fine", argument])


def test_an_input_cannot_be_the_file_that_standard_output_is_appended_to():
    stdout = os.dup(1)
    try:
        with Path("a.jsonl").open("a") as file:
            os.dup2(file.fileno(), 1)
        with pytest.raises(SetupError, match="is an input"):
            InputReader(["a.jsonl"])
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def test_a_whole_body_brings_parameters_over_the_common_ones():
    inputs = InputReader(
        ['{"inputs": "x", "parameters": {"a": 2}}', '{"text": "y"}'], None, '{"a": 1, "b": 1}'
    )
    assert list(map(inputs.read_request, inputs)) == [
        RequestContent("x", {"a": 2, "b": 1}),
        RequestContent({"text": "y"}, {"a": 1, "b": 1}),
    ]
