"""Tests classifiers, rerankers and comparisons on tiny checkpoints: their variants, engines and errors."""

import random

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from batchyard import InvalidInput, Item, Request
from batchyard.errors import LoadError
from batchyard.messages import TRUNCATED
from batchyard.tasks.networks import text_classifier
from batchyard.tasks.text.tokenizer import Tokenizer
from tests.checkpoints import (
    TEXTS,
    WORDS,
    Pipeline,
    assert_same,
    photo,
    tiny_clip,
    tiny_encoder,
    write_json,
)

pytestmark = pytest.mark.usefixtures("inline_export")

TAGS = dict(enumerate(["O", "B-X", "I-X", "Y"]))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    return {
        "classifier": tiny_encoder(root / "classifier", "BertForSequenceClassification"),
        "ranker": tiny_encoder(root / "ranker", "BertForSequenceClassification", num_labels=1),
        "tagger": tiny_encoder(root / "tagger", "BertForTokenClassification", id2label=TAGS),
        "encoder": tiny_encoder(root / "encoder"),
        "clip": tiny_clip(root / "clip"),
    }


def test_tokens_are_tagged_alike_on_the_onnx_engine(folders, settings):
    theirs = transformers.pipeline("token-classification", str(folders["tagger"]), device="cpu")
    expected = [theirs(text, aggregation_strategy="simple") for text in TEXTS[:5]]
    assert {each["entity_group"] for found in expected for each in found} == {"X", "Y"}
    assert_same(Pipeline(folders["tagger"], settings, engine="onnx").batch(TEXTS[:5]), expected)


@pytest.mark.parametrize(
    "config",
    [
        transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=99, initializer_range=0.5),
        transformers.XLNetConfig(
            d_model=16, n_layer=1, n_head=2, d_inner=8, vocab_size=99, initializer_range=0.5
        ),
    ],
    ids=lambda config: config.model_type,
)
def test_a_classifier_that_reads_the_last_token_is_not_misled_by_padding(config, tmp_path, settings):
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(
        tiny_encoder(tmp_path)
    )
    for fixed_size in (False, True):
        alone, together = Pipeline(tmp_path, settings, fixed_size=fixed_size).alone_and_together(TEXTS[:4])
        assert_same(together, alone)


def test_bart_takes_texts_and_pairs_in_one_batch(tmp_path, settings):
    layers = {
        f"{part}_{what}": 1 for part in ("encoder", "decoder") for what in ("layers", "attention_heads")
    }
    config = transformers.BartConfig(
        vocab_size=99, d_model=8, eos_token_id=3, pad_token_id=0, init_std=0.5, **layers
    )
    transformers.BartForSequenceClassification(config).save_pretrained(tiny_encoder(tmp_path))
    alone, together = Pipeline(tmp_path, settings).alone_and_together(["a cat", ["a", "dog"], "the cat sat"])
    assert_same(together, alone)
    network = text_classifier.load(tmp_path, False, "float32")["text"]
    for sample in text_classifier.samples(tmp_path, False)["text"]:
        logits = network(**{name: torch.from_numpy(ids) for name, ids in sample.items()})["logits"]
        assert len(logits) == len(sample["input_ids"])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", [(100, 101), (300, 100), (30, 500), (100, 100), (900, 600)])
def test_a_long_pair_is_cut_as_the_library_cuts_it_without_its_cost(folders, side, lengths):
    texts = [" ".join(random.Random(count + at).choices(WORDS, k=count)) for at, count in enumerate(lengths)]
    theirs = transformers.AutoTokenizer.from_pretrained(folders["ranker"], truncation_side=side)
    found = Tokenizer(folders["ranker"], 48, False).encoding_for(
        Request(None, {"truncation_direction": side}), *texts
    )
    assert found["input_ids"] == [theirs(*texts, truncation=True, max_length=48)["input_ids"]]
    assert len(found.encodings[0].overflowing) < 20


def test_a_cross_encoder_as_the_library_saves_it_reranks(folders, tmp_path, settings):
    theirs, pairs = CrossEncoder(str(folders["ranker"]), device="cpu"), [["the cat", text] for text in TEXTS]
    theirs.save(str(tmp_path))
    ours = Pipeline(tmp_path, settings)
    assert ours.checked.task == "text-ranking"
    assert_same(ours.batch(pairs), theirs.predict(pairs).tolist())


def test_a_classifier_of_two_labels_reranks_by_its_last(folders, settings):
    pair = {"text": "the cat", "text_pair": "a dog"}
    scores = {each["label"]: each["score"] for each in Pipeline(folders["classifier"], settings).one(pair)}
    assert Pipeline(folders["classifier"], settings, task="text-ranking").one(pair) == pytest.approx(
        scores["LABEL_1"]
    )


@pytest.mark.parametrize("measure", ["dot", "euclidean", "manhattan"])
def test_sentences_are_compared_by_the_checkpoints_own_measure(measure, folders, tmp_path, settings):
    theirs = SentenceTransformer(str(folders["encoder"]), device="cpu", similarity_fn_name=measure)
    theirs.save(str(tmp_path))
    expected = theirs.similarity(theirs.encode(TEXTS[:1]), theirs.encode(TEXTS[1:5]))[0].tolist()
    assert_same(
        Pipeline(tmp_path, settings).one({"source_sentence": TEXTS[0], "sentences": TEXTS[1:5]}), expected
    )


def test_a_long_comparison_takes_many_steps_and_a_short_one_beside_it_ends_first(folders, settings):
    ours = Pipeline(folders["encoder"], settings)
    requests = [
        Request({"source_sentence": "a", "sentences": many}) for many in (TEXTS * 100, [], TEXTS * 100)
    ]
    batch = [Item(ours.before.preprocess(request)) for request in requests]
    batch[2].ended = True
    first, *middle, last = [[each is not None for each in step] for step in ours.model.steps(batch)]
    assert (first, last, len(middle) > 3) == ([False, True, False], [True, False, False], True)
    assert TRUNCATED in requests[0].state


@pytest.mark.parametrize(
    ("model", "sent", "parameters", "message"),
    [
        ("classifier", {"text": "a"}, {}, "send a pair of texts"),
        ("classifier", "a", {"top_k": 0}, "top_k must be a whole number"),
        ("classifier", TEXTS[-1], {"truncate": False}, "over this model's 48 tokens"),
        ("ranker", "a", {}, "send a pair of texts"),
        ("ranker", ["a", "b"], {"top_k": 1}, "unknown parameter 'top_k'"),
        ("tagger", "a", {"aggregation_strategy": "best"}, "one of: none, simple"),
        ("tagger", "a", {"ignore_labels": "O"}, "must be a list of strings"),
        ("tagger", "a", {"stride": 40}, "from 0 to 24"),
        ("tagger", "a " * 60_000, {"stride": 4}, "100,000 characters"),
        ("encoder", {"sentences": ["a"]}, {}, "to compare texts, send"),
        ("encoder", {"source_sentence": "a", "sentences": ["a"] * 1001}, {}, "may hold 1000 strings"),
        ("encoder", "a", {"dimensions": 17}, "may be 16 at most"),
        ("encoder", "a", {"truncation_direction": "up"}, "one of: left, right"),
        ("clip", photo(), {"candidate_labels": []}, "at least one"),
        ("clip", photo(), {"candidate_labels": ["a"], "hypothesis_template": "{0.__class__}"}, "with one {}"),
        ("clip", "a cat", {"candidate_labels": ["a"]}, "takes images, not text"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(model, sent, parameters, message, folders, settings):
    with pytest.raises(InvalidInput) as caught:
        Pipeline(folders[model], settings).one(sent, **parameters)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("model", "sent", "name"),
    [
        ("classifier", "a cat", "top_k"),
        ("encoder", "a cat", "dimensions"),
        ("tagger", "a cat " * 40, "stride"),
        ("ranker", ["a", "a cat"], "max_tokens_per_doc"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_whole_number_may_have_a_decimal_point(model, sent, name, folders, settings):
    pipeline = Pipeline(folders[model], settings)
    assert pipeline.one(sent, **{name: 1.0}) == pipeline.one(sent, **{name: 1})


@pytest.mark.parametrize("engine", ["onnx", "compile"])
def test_speech_runs_on_eager_torch_alone(engine, tmp_path, settings):
    write_json(tmp_path / "config.json", {"architectures": ["HubertForCTC"], "model_type": "hubert"})
    for name in ("preprocessor_config.json", "vocab.json"):
        write_json(tmp_path / name, {})
    with pytest.raises(LoadError, match=f"does not run on the {engine} engine"):
        Pipeline(tmp_path, settings, engine=engine)
