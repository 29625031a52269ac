"""Tests text of every length and form, through the processors that take it."""

from pathlib import Path

import huggingface_hub
import pytest
import transformers
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from batchyard import InvalidInput, Request
from batchyard.messages import TRUNCATED
from batchyard.settings import Settings
from batchyard.tasks.media.decode_text import read_text
from batchyard.tasks.text.tokenizer import MAX_CHARACTERS, Tokenizer
from tests.checkpoints import Pipeline, photo, tiny_classifier, tiny_clip, tiny_encoder
from tests.published import SIGLIP
from tests.tasks.capped import capped


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory):
    settings = Settings(cache_dir=tmp_path_factory.mktemp("cache"), device="cpu", threads=1)
    makers = {"encoder": tiny_encoder, "clip": tiny_clip, "classifier": tiny_classifier}
    return {name: Pipeline(make(tmp_path_factory.mktemp(name)), settings) for name, make in makers.items()}


@pytest.fixture(scope="module")
def sentencepiece():
    """Return our tokenizer and the library's."""
    folder = huggingface_hub.snapshot_download(SIGLIP, allow_patterns=["*.json", "*.model"])
    return Tokenizer(Path(folder), 64, trusted=False), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(("name", "words"), [("encoder", 46), ("clip", 75)])
def test_truncation_is_noted_from_the_first_token_too_many(pipelines, name, words):
    processor = pipelines[name].before
    fitting, over = Request("a " * words, {"truncate": False}), Request("a " * (words + 1))
    assert (processor.preprocess(fitting)["input_ids"] == processor.preprocess(over)["input_ids"]).all()
    assert (TRUNCATED in fitting.state, over.state[TRUNCATED]) == (False, True)
    with pytest.raises(InvalidInput, match=f"over this model's {words + 2} tokens"):
        processor.preprocess(Request(over.inputs, {"truncate": False}))


@pytest.mark.parametrize("name", ["encoder", "clip"])
def test_half_an_emoji_is_read_as_the_replacement_character(pipelines, name):
    assert pipelines[name].one("a \ud83d cat") == pipelines[name].one("a \ufffd cat")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_raw_body_is_read_as_its_text(encoding):
    assert read_text("[1] the café 🚀\r\n".encode(encoding)) == "[1] the café 🚀\r\n"


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ("un café noir".encode("latin-1"), "not UTF-8 or UTF-16"),
        (b"\1\2\3\4", "not UTF-8 or UTF-16"),
        (b"%PDF-1.4\n", r"not a file \(PDF\)"),
        (b'["a", "b"]', "looks like JSON or a form"),
        (b"'{inputs:a}'", "looks like JSON or a form"),
        (b"inputs=a+cat", "looks like JSON or a form"),
        (b"truncate=false&text=a+cat", "looks like JSON or a form"),
    ],
)
def test_a_raw_body_that_is_not_plain_text_is_told_so(sent, message):
    with pytest.raises(InvalidInput, match=message):
        read_text(sent)


def test_raw_text_for_a_model_whose_bytes_are_images_is_told_how_to_be_sent(pipelines):
    with pytest.raises(InvalidInput, match=r'the body is text.*{"inputs"'):
        pipelines["clip"].one(b"a cat")


@pytest.mark.parametrize("length", range(9000, 9004))
@pytest.mark.parametrize("rest", ["", " and more" * 5000], ids=["alone", "before other words"])
def test_a_very_long_word_is_split_as_sentencepiece_splits_all_of_it(sentencepiece, length, rest):
    ours, theirs = sentencepiece
    text = "a" * length + rest
    assert ours(text) == (theirs.encode(text, truncation=True), True)


@pytest.fixture(scope="module")
def tokenise(tmp_path_factory):
    folder = tiny_encoder(tmp_path_factory.mktemp("capped"))
    setup = f"""
from batchyard.tasks.media.decode_text import read_text
from batchyard.tasks.text.tokenizer import Tokenizer
tokenizer = Tokenizer(Path({str(folder)!r}), 48, False)
"""
    with capped(setup, "len(tokenizer(read_text(sent))[0])") as run:
        yield run


@pytest.mark.parametrize(("filler", "tokens"), [(b" ", "3"), (b"a", "4")], ids=["white space", "one word"])
def test_text_with_hardly_any_words_has_a_limit(tokenise, filler, tokens):
    assert tokenise(filler * (MAX_CHARACTERS - 4) + b" cat", megabytes=200, seconds=10) == tokens
    refusal = tokenise(filler * MAX_CHARACTERS * 10 + b" cat", megabytes=200, seconds=10)
    assert "more than 1,000,000 characters with hardly any words" in refusal


def test_prose_of_any_length_costs_little_more_than_its_bytes(tokenise):
    assert tokenise(b"the cat sat " * 5_000_000, megabytes=100, seconds=5) == "48"


TEXT = st.text(st.characters(exclude_categories=()) | st.sampled_from("\0\ud83d\ufeff \n"))
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)
NAMES = ["normalize", "truncate", "prompt_name", "top_k", "function_to_apply", "candidate_labels"]
SPECIAL = st.sampled_from(["", "[SEP]", "<|endoftext|>", "data:,", "data:;base64,\ud83d", photo()])


@pytest.mark.parametrize("name", ["encoder", "clip", "classifier"])
@examples(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    sent=st.one_of(TEXT, SPECIAL, st.binary(), JSON),
    parameters=st.just({}) | st.dictionaries(st.sampled_from(NAMES), JSON | st.just(10**30), max_size=2),
)
def test_any_input_and_parameters_get_an_answer_or_a_refusal(pipelines, name, sent, parameters):
    try:
        answer = pipelines[name].one(sent, **parameters)
    except InvalidInput as error:
        assert 0 < len(str(error).encode()) < 600
    else:
        assert answer and "nan" not in str(answer)
