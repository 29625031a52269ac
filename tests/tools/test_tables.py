"""Tests how tables are read, and which of their columns each kind of model gets."""

from pathlib import Path

import pytest

from batchyard.errors import SetupError
from batchyard.messages import DeclaredTensor
from batchyard.tools.columns import ModelInputs
from batchyard.tools.inputs import InputReader, TableOptions
from batchyard.tools.rows import EMPTY

TEXT = ModelInputs("text-classification", is_custom=False)
RANKER = ModelInputs("text-ranking", is_custom=False)
CUSTOM = ModelInputs()
UNNAMED = ModelInputs("tabular", [DeclaredTensor("input", "FP64", (2,))], is_custom=False)
NAMED = ModelInputs(
    "tabular", [DeclaredTensor("age", "FP64", ()), DeclaredTensor("zip", "BYTES", ())], is_custom=False
)
CLEAN = 'id,review\n1,good\n2,"dull, slow"\n3,café\n'
REVIEWS = ["good", "dull, slow", "café"]


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, model=TEXT, *columns, name="t.csv", has_header=True):
    """Return each row's input. A row that fails gives its message, after an exclamation mark."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    inputs = InputReader([name], table=TableOptions(columns, has_header))
    inputs.model, found = model, []
    for each in inputs:
        try:
            found.append(each.read())
        except SetupError as error:
            found.append(f"!{error}")
    return found


VARIANTS = {
    "clean": CLEAN,
    "semicolons": "id;review\n1;good\n2;dull, slow\n3;café\n",
    "tabs": "id\treview\n1\tgood\n2\tdull, slow\n3\tcafé\n",
    "pipes": "id|review\n1|good\n2|dull, slow\n3|café\n",
    "sep line": "sep=:\r\nid:review\n1:good\n2:dull, slow\n3:café\n",
    "byte order mark": "\ufeff" + CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n"),
    "doubled returns": CLEAN.replace("\n", "\r\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "no last line ending": CLEAN.strip(),
    "title": "Reviews of March\n" + CLEAN,
    "padded titles": "Reviews,\nExported 2024,\n,\n" + CLEAN,
    "title with a comma": "Reviews, March\n" + CLEAN.replace("review", "text"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,\n  \n"),
    "pandas' index": ',review\n0,good\n1,"dull, slow"\n2,café\n',
    "trailing separators": 'id,review\n1,good,\n2,"dull, slow",\n3,café,\n',
    "unused columns": CLEAN.replace("\n", ",,\n"),
    "spaces after commas": 'id, review\n1, good\n2, "dull, slow"\n3, café\n',
    "joined files": CLEAN.replace("3,", "\ufeffid,review\n3,"),
    "one column": 'text\ngood\n"dull, slow"\ncafé\n',
    "one column and no quotes": "text\ngood\ndull, slow\ncafé\n",
    "title as wide as the table": "Author,Ada\n\n" + CLEAN.replace("id,review", "name,text"),
    "one column under a title": 'Reviews\ntext\ngood\n"dull, slow"\ncafé\n',
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_ordinary_variant_gives_the_clean_files_inputs(variant):
    assert read(VARIANTS[variant]) == REVIEWS


@pytest.mark.parametrize(
    ("content", "model", "columns", "message"),
    [
        (CLEAN.encode("cp1252"), TEXT, [], 't.csv:4: this is not UTF-8 text: .* "CSV UTF-8"'),
        (CLEAN.encode("utf-16"), TEXT, [], "t.csv:1: .* UTF-16 does: save the file as UTF-8"),
        (CLEAN.encode("utf-16-le"), TEXT, [], "t.csv:1: .* UTF-16 does: save the file as UTF-8"),
        ('id,text\n1,"open\n2,b\n3,c\n', TEXT, [], "t.csv:2: a quote is not closed"),
        ("id,title,body\n1,a,b\n", TEXT, [], "--column NAME. The columns are 'id', 'title', 'body'"),
        ("id,stars\n1,5\n", TEXT, [], "--column NAME"),
        ("text,text\na,b\n", TEXT, [], "several columns .* 'text#1', 'text#2'"),
        (CLEAN, TEXT, ["body"], "no column is named 'body'.* 'id', 'review'"),
        ("1,good\n2,bad\n", TEXT, [], "looks like data: add --no-header"),
        ("I loved it\nIt was dull\n", TEXT, [], "looks like data"),
        ("Reviews\n\nreview\ngood\nbad\n", TEXT, [], "may be a title"),
        ("Reviews, March\n" + CLEAN, TEXT, [], "may be a title"),
        ("reviews\nreview\nI loved it\n", TEXT, [], "may be a title"),
        ("Sales report\nMade on 1 May 2024\nCustomer review\nI loved it!\n", TEXT, [], "may be a title"),
        ("Reviews, March\nreview\nI loved it\n", TEXT, [], "--column NAME"),
        ("name,comment\n" + "Ada,\n" * 100 + "Bo,good\n", TEXT, [], "--column NAME"),
        ('id,kind,body\n1,html,"a\nb"\n2,text,c\n3,html,d\n', TEXT, [], "'id', 'kind', 'body'"),
        ("kind,body\r\r\ntext,a\r\r\nhtml,b\r\r\n", TEXT, [], "'kind', 'body'"),
        ("1.5,2\n3,4\n", UNNAMED, [], "looks like data"),
        ("query,passage\na,b\n", RANKER, [], "two columns, its text and text_pair"),
        ("a,b,target\n1,2,3\n", UNNAMED, [], "takes 2 columns.* 'a', 'b', 'target'"),
        ("a,b\n1,2\n", NAMED, [], "takes the columns 'age', 'zip'"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused_with_the_cause(content, model, columns, message):
    with pytest.raises(SetupError, match=message):
        read(content, model, *columns)


def test_a_damaged_row_fails_alone_and_an_empty_cell_keeps_its_place():
    long = "x" * 200_000
    rows = f'id,text\n1,a, b\n2,"a" b\n3\n4,\n5,"two\r\n\r\nlines"\n6,{long}\n7,a\n8,b\n'
    wide, quoted, short, *others = read(rows)
    assert wide.startswith("!t.csv:2: the row has 3 cells") and "must be doubled" in quoted
    assert short == "!t.csv:4: the row has no 'text'"
    assert others == [EMPTY, "two\r\n\r\nlines", long, "a", "b"]
    assert read('text\na\n""\nb\n') == ["a", EMPTY, "b"]


@pytest.mark.parametrize(
    ("content", "model", "columns", "expected"),
    [
        ("Reviews, March\nid,review\n1,b\n", TEXT, ["review"], "b"),
        ("id,kind,body\n1,text,b c d\n", TEXT, ["body"], "b c d"),
        ("review\nI loved it\n", TEXT, [], "I loved it"),
        ("Review\nI loved this film\n", TEXT, [], "I loved this film"),
        ("Reviews\nreview\nb\n", TEXT, ["review"], "b"),
        ("text,text,text#2\na,b,c\n", TEXT, ["text#2#2"], "b"),
        ("title,Text\na,b\n", TEXT, [], "b"),
        ("user_id,stars,review\nu7,5,b\n", TEXT, [], "b"),
        ("text,text\na,b\n", TEXT, ["text#2"], "b"),
        ("id,text_pair,text\n1,b,a\n", TEXT, [], {"text": "a", "text_pair": "b"}),
        ("passage,query\nb,a\n", RANKER, ["query", "passage"], {"text": "a", "text_pair": "b"}),
        ("passage,query\nb,a\n", RANKER, ["query,passage"], {"text": "a", "text_pair": "b"}),
        (
            "context,question,answer\nb,a,c\n",
            ModelInputs("question-answering", is_custom=False),
            [],
            {"question": "a", "context": "b"},
        ),
        (",0,1\n0,1.5,\n", UNNAMED, [], [1.5, None]),
        ("a;b\n1,5;-2\n", UNNAMED, [], [1.5, -2]),
        ("a,b,c\n1,True,1152921504606846977\n", UNNAMED, ["c", "b"], [2**60 + 1, True]),
        ("Zip,name,age\n007,x,NaN\n", NAMED, [], {"age": None, "zip": "007"}),
        ("code,years\n007,4\n", NAMED, ["years", "code"], {"age": 4, "zip": "007"}),
        ("a,b,c\n007,x,y\n", CUSTOM, ["a", "b"], {"a": "007", "b": "x"}),
    ],
)
def test_each_kind_of_model_gets_its_own_form_of_a_row(content, model, columns, expected):
    assert read(content, model, *columns) == [expected]


def test_the_lines_inside_a_cell_do_not_decide_the_separator():
    code = "main()\n" + "\tstep()\n" * 9
    assert read("id,code\n" + f'1,"{code}"\n' * 3) == [code] * 3


def test_a_number_that_can_be_read_in_two_ways_fails_its_row():
    assert "no thousands separator" in read('a,b\n"1,234",2\n', UNNAMED)[0]
    assert "decimal comma" in read("a;b\n1,5;2\n1.234;2\n", UNNAMED)[1]


def test_a_table_may_have_no_header():
    assert read("1.5,2\n3,4\n", UNNAMED, has_header=False) == [[1.5, 2], [3, 4]]
    assert read("x,good\ny,bad\n", TEXT, "2", has_header=False) == ["good", "bad"]


def test_an_object_is_a_row_unless_the_model_takes_it_as_it_is():
    rows = '{"id": 1, "text": "a"}\n{"text": "b"}\n{"text": null}\n{"id": 4}\n'
    assert read(rows, name="t.jsonl") == ["a", "b", EMPTY, "!t.jsonl:4: the row has no 'text'"]
    assert read(rows, CUSTOM, name="t.jsonl")[0] == {"id": 1, "text": "a"}
    assert read(rows, CUSTOM, "text", name="t.jsonl")[0] == "a"
    pair, single = read('{"text": "a", "text_pair": "b"}\n{"text": "a"}\n', RANKER, name="t.jsonl")
    assert pair == {"text": "a", "text_pair": "b"} and "two columns" in single


def test_a_table_with_another_suffix_is_not_sent_as_one_text():
    for text in (VARIANTS["tabs"], VARIANTS["padded titles"], CLEAN.replace("review", "Review (in English)")):
        assert "--read-as csv" in read(text, name="t.txt")[0]
    assert read("Dear Sir, hello\nYours, Ada", name="t.txt") == ["Dear Sir, hello\nYours, Ada"]
    with pytest.raises(SetupError, match="apply to tables"):
        read(CLEAN, TEXT, "review", name="t.txt")
