"""Tests which retrieval checkpoints stay on the fast path, which go to the library, and which are refused."""

import json
import shutil
import socket

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize

from batchyard.errors import LoadError
from batchyard.sources.file_filter import FileFilter, select_files
from batchyard.tasks import loading
from batchyard.tasks.checkpoints import objections, sentence_refusals
from batchyard.tasks.checkpoints.sentence_architectures import PADDABLE
from batchyard.tasks.detection import detect
from tests.checkpoints import TEXTS, Pipeline, no_files, revision_of, tiny_encoder, write_json
from tests.tasks import retrievers
from tests.tasks.retrievers import PAIR_TEMPLATE, decoder, edit, encode, write_modules

MODULE = "sentence_bert_config.json"
SETTINGS = "config_sentence_transformers.json"
STOCK = "sentence_transformers.models"
CHAT_ONLY = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}a"
WORDY = [text for text in TEXTS if text]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    builders = {
        "embedder": lambda folder: retrievers.embedder(folder, Dense(16, 8), Normalize()),
        "reranker": retrievers.reranker,
        "library": retrievers.layer_norm,
        "router": retrievers.routed,
        "splade": retrievers.splade,
        "colbert": retrievers.colbert,
        "plain": tiny_encoder,
    }
    return {name: build(tmp_path_factory.mktemp(name) / "model") for name, build in builders.items()}


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda name: shutil.copytree(originals[name], tmp_path / "model")


def reason(folder, task=None):
    """Return why the checkpoint is on the library path, or None if it is on the fast path."""
    found = detect(folder, task, trusted=False)
    assert found.model.__name__.startswith("Library") == (found.reason is not None)
    return found.reason


@pytest.mark.parametrize("name", ["embedder", "reranker"])
def test_a_made_up_key_in_any_file_leaves_the_fast_path(name, copy_of):
    folder = copy_of(name)
    assert reason(folder) is None
    files = [file for file in folder.rglob("*.json") if file.name != "tokenizer.json"]
    assert len(files) >= 5
    for file in files:
        before = file.read_text()
        content = json.loads(before)
        (content[-1] if isinstance(content, list) else content)["made_up"] = 1
        write_json(file, content)
        assert file.name in reason(folder) and "made_up" in reason(folder)
        file.write_text(before)


@pytest.mark.parametrize(
    ("name", "file", "changes", "named"),
    [
        ("embedder", MODULE, {"model_args": {"add_pooling_layer": False}}, "model_args"),
        ("embedder", MODULE, {"tokenizer_args": {"model_max_length": 5}}, "tokenizer_args"),
        ("embedder", MODULE, {"config_args": {"is_decoder": True}}, "config_args"),
        ("embedder", MODULE, {"transformer_task": "fill-mask"}, "transformer_task"),
        ("embedder", MODULE, {"modality_config": {"text": {"method": "forward"}}}, "modality_config"),
        ("embedder", MODULE, {"query_length": 5}, "query_length"),
        ("embedder", "1_Pooling/config.json", {"include_prompt": "no"}, "include_prompt"),
        ("embedder", "2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("embedder", "3_Normalize/config.json", {"module_output_name": "other"}, "module_output_name"),
        ("embedder", SETTINGS, {"similarity_fn_name": "maxsim"}, "similarity_fn_name"),
        ("embedder", SETTINGS, {"requirements": {"torch": ">=99"}}, "requirements"),
        ("embedder", "processor_config.json", {}, "processor_config.json"),
        ("reranker", MODULE, {"max_seq_length": 5}, "max_seq_length"),
        ("reranker", SETTINGS, {"activation_fn": "torch.nn.Tanh"}, "torch.nn.Tanh"),
        ("reranker", "config.json", {"sentence_transformers": {"made_up": 1}}, "made_up"),
        ("plain", "tokenizer_config.json", {"chat_template": PAIR_TEMPLATE}, "chat template"),
        ("plain", SETTINGS, {"prompts": {"query": "a"}}, "without a modules.json"),
        ("plain", "config.json", {"model_type": "fnet"}, "padding may change"),
    ],
)
def test_a_value_that_the_fast_path_does_not_follow_is_named(name, file, changes, named, copy_of):
    edit((folder := copy_of(name)) / file, **changes)
    assert named in reason(folder)


def assert_fast_and_as_the_library(folder, settings, texts=WORDY):
    ours, theirs = (
        Pipeline(folder, settings, task="feature-extraction"),
        SentenceTransformer(str(folder), device="cpu"),
    )
    assert ours.fetched.task.reason is None
    np.testing.assert_allclose(ours.batch(texts), [encode(theirs, text) for text in texts], atol=1e-4)


def test_an_old_name_for_the_transformers_settings_is_read(copy_of, settings):
    ((folder := copy_of("embedder")) / MODULE).unlink()
    edit(folder / "sentence_roberta_config.json", max_seq_length=5, do_lower_case=True)
    assert_fast_and_as_the_library(folder, settings, [*WORDY, "The [SEP] Cat"])


def test_a_plain_language_model_is_pooled_by_its_last_token(tmp_path, settings):
    assert_fast_and_as_the_library(decoder(tmp_path, padding_side="left"), settings)


@pytest.mark.parametrize("model_type", sorted(PADDABLE))
def test_padding_changes_no_answer_of_a_type_on_the_fast_path(model_type, tmp_path, settings):
    config = transformers.AutoConfig.for_model(model_type)
    small = retrievers.SHAPE | {"vocab_size": 20, "pad_token_id": 0, "num_key_value_heads": 2, "head_dim": 8}
    small |= {"embedding_size": 16, "d_ff": 16, "d_kv": 8, "hidden_dim": 16, "pooler_hidden_size": 16}
    for key, value in small.items():
        if hasattr(config, key):
            setattr(config, key, value)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:1]
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=retrievers.word_tokenizer(), pad_token="[PAD]", model_max_length=30
    ).save_pretrained(tmp_path)
    assert_fast_and_as_the_library(tmp_path, settings, WORDY[:3])


@pytest.mark.parametrize(
    ("model_type", "changes", "is_fast"),
    [
        ("t5", {"n_positions": 16}, True),
        ("t5", {"n_positions": 16, "made_up": 1}, False),
        ("xglm", {"max_position_embeddings": 16}, False),
    ],
)
def test_a_network_with_no_table_of_positions_reads_up_to_max_seq_length(
    model_type, changes, is_fast, tmp_path, settings
):
    edit(decoder(tmp_path, model_type, "AutoModel") / "config.json", max_position_embeddings=None)
    edit(tmp_path / "config.json", **changes)
    edit(with_pooling(tmp_path) / MODULE, max_seq_length=40)
    ours, theirs = Pipeline(tmp_path, settings), SentenceTransformer(str(tmp_path), device="cpu")
    assert (ours.fetched.task.reason is None) == is_fast
    np.testing.assert_allclose(ours.batch(WORDY), [encode(theirs, text) for text in WORDY], atol=1e-4)


def with_pooling(folder):
    write_modules(folder, [("", f"{STOCK}.Transformer"), ("pooling", f"{STOCK}.Pooling")])
    write_json(folder / "pooling/config.json", {"embedding_dimension": 16})
    return folder


def test_the_encoder_of_a_stanford_colbert_can_still_make_dense_vectors(tmp_path, settings):
    folder = retrievers.stanford(tmp_path)
    assert detect(folder, None, False).name == "multi-vector-embedding"
    assert_fast_and_as_the_library(folder, settings)
    assert detect(with_pooling(folder), None, False).name == "feature-extraction"


def test_only_a_retrieval_model_may_not_name_its_base(copy_of, settings, connections):
    edit((folder := copy_of("colbert")) / "config.json", base_model_name_or_path="some/base")
    assert Pipeline(folder, settings).one("a cat") and not connections
    edit(folder / MODULE, transformer_task="retrieval")
    with pytest.raises(LoadError, match="leads out of the checkpoint"):
        detect(folder, None, trusted=False)


@pytest.mark.parametrize(
    ("name", "module"), [("router", "document_0_Transformer"), ("library", "2_LayerNorm")]
)
def test_the_check_of_a_source_finds_a_module_with_no_weights(name, module, copy_of, settings):
    ((folder := copy_of(name)) / module / "model.safetensors").unlink()
    with pytest.raises(LoadError, match=f"no weights .* in {module}"):
        loading.resolve(revision_of(folder), settings, no_files)


def test_a_classifier_whose_template_is_only_for_chat_gets_plain_pairs(tmp_path, settings, caplog):
    folder = tiny_encoder(tmp_path, "BertForSequenceClassification", num_labels=1)
    expected = CrossEncoder(str(folder), device="cpu").predict([["the cat", "a dog"]])[0]
    (folder / "chat_template.jinja").write_text(CHAT_ONLY)
    assert Pipeline(folder, settings).one(["the cat", "a dog"]) == pytest.approx(expected, abs=1e-4)
    assert "chat template" in caplog.text


def test_a_saved_sigmoid_is_applied_to_the_last_of_several_labels(tmp_path, settings):
    folder = tiny_encoder(tmp_path, "BertForSequenceClassification", num_labels=2)
    edit(folder / "config.json", sbert_ce_default_activation_function="torch.nn.modules.activation.Sigmoid")
    expected = CrossEncoder(str(folder), device="cpu").predict([["the cat", "a dog"]])[0, -1]
    found = Pipeline(folder, settings, task="text-ranking").one(["the cat", "a dog"])
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("changes", [{}, {"made_up": 1}], ids=["fast", "library"])
def test_a_saved_identity_keeps_the_sigmoid_and_is_logged(changes, copy_of, settings, caplog):
    edit((folder := copy_of("reranker")) / SETTINGS, **changes)
    expected = Pipeline(folder, settings).one(["the cat", "a dog"])
    assert "Identity" not in caplog.text
    edit(folder / SETTINGS, activation_fn="torch.nn.modules.linear.Identity")
    assert Pipeline(folder, settings).one(["the cat", "a dog"]) == pytest.approx(expected)
    assert "names Identity as its activation" in caplog.text


def test_an_adapter_does_not_hide_that_its_base_has_no_head(copy_of, settings):
    add_adapter(folder := copy_of("plain"), transformers.AutoModel)
    with pytest.raises(LoadError, match="lacks weights that this task needs: classifier"):
        Pipeline(folder, settings, task="text-ranking")


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("splade", "feature-extraction", "saved as a SparseEncoder.*set spec.task to sparse-embedding"),
        ("colbert", "sentence-similarity", "saved as a MultiVectorEncoder"),
        ("embedder", "sparse-embedding", "saved as a SentenceTransformer"),
        ("embedder", "text-ranking", "lacks weights that this task needs: classifier"),
        ("plain", "sparse-embedding", "ForMaskedLM.*random weights"),
        ("plain", "multi-vector-embedding", "random weights"),
    ],
)
def test_a_task_that_would_get_another_head_is_refused(name, task, message, originals, settings):
    with pytest.raises(LoadError, match=message):
        Pipeline(originals[name], settings, task=task)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("library", "model.safetensors"),
        ("library", "3_Dense/model.safetensors"),
        ("splade", "model.safetensors"),
        ("router", "document_0_Transformer/model.safetensors"),
    ],
)
def test_a_missing_weight_is_refused(name, file, copy_of, settings):
    weights = safetensors.torch.load_file((folder := copy_of(name)) / file)
    dropped = min(each for each in weights if each.endswith("bias"))
    kept = {name: each.clone() for name, each in weights.items() if name != dropped}
    safetensors.torch.save_file(kept, folder / file, {"format": "pt"})
    with pytest.raises(LoadError, match=dropped):
        Pipeline(folder, settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"words": ()}, "no tokens for `yes` and `no`"),
        ({"chat_template": CHAT_ONLY}, "chat template"),
    ],
)
def test_a_language_model_that_cannot_rerank_is_refused(options, message, tmp_path, settings):
    with pytest.raises(LoadError, match=message):
        Pipeline(decoder(tmp_path, **options), settings, task="text-ranking")


def test_a_cross_encoder_with_a_template_is_no_plain_classifier(tmp_path):
    with pytest.raises(LoadError, match="cannot do text-classification"):
        detect(retrievers.reranker(tmp_path / "model", PAIR_TEMPLATE), "text-classification", trusted=False)


OWN_MODULE = """
from pathlib import Path
from sentence_transformers.base.modules import Normalize

Path({marker!r}).touch()

class Negate(Normalize):
    def forward(self, features):
        features["sentence_embedding"] = -features["sentence_embedding"]
        return features
"""


def test_a_module_of_the_checkpoints_own_runs_only_when_it_is_trusted(copy_of, originals, tmp_path, settings):
    folder, marker = copy_of("plain"), tmp_path / "ran"
    (folder / "own.py").write_text(OWN_MODULE.format(marker=str(marker)))
    write_json(folder / "pooling/config.json", {"embedding_dimension": 16})
    write_modules(
        folder, [("", f"{STOCK}.Transformer"), ("pooling", f"{STOCK}.Pooling"), ("last", "own.Negate")]
    )
    with pytest.raises(LoadError, match=r"module own\.Negate.*trustRemoteCode"):
        Pipeline(folder, settings)
    assert not marker.exists()
    plain = np.array(Pipeline(originals["plain"], settings).one("a cat"))
    np.testing.assert_allclose(
        Pipeline(folder, settings, trust_remote_code=True).one("a cat"), -plain, atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "file", "changes", "message"),
    [
        ("library", "3_Dense/config.json", {"activation_function": "own.Swish"}, "trustRemoteCode"),
        ("reranker", SETTINGS, {"activation_fn": "torch.seed"}, "trustRemoteCode"),
        ("library", MODULE, {"model_args": {"weights_only": False}}, "trustRemoteCode"),
        ("library", MODULE, {"model_args": {"attn_implementation": "some/kernel"}}, "trustRemoteCode"),
        ("library", MODULE, {"modality_config": {"text": {"method": "train"}}}, "trustRemoteCode"),
        ("library", "config.json", {"auto_map": {"AutoModel": "own.Model"}}, "trustRemoteCode"),
        ("router", "router_config.json", {"types": {"a": f"{STOCK}.importlib"}}, "trustRemoteCode"),
        ("router", "router_config.json", {"types": {"../a": f"{STOCK}.Dense"}}, "outside the checkpoint"),
        ("library", MODULE, {"tokenizer_name_or_path": "some/tokenizer"}, "out of the checkpoint"),
        ("library", MODULE, {"processor_name": "some/processor"}, "out of the checkpoint"),
    ],
)
def test_a_setting_that_names_code_or_another_place_is_refused(name, file, changes, message, copy_of):
    edit((folder := copy_of(name)) / file, **changes)
    with pytest.raises(LoadError, match=message):
        detect(folder, None, trusted=False)


@pytest.fixture(autouse=True)
def connections(monkeypatch):
    """Record each attempt to look up or reach a host, and fail it."""
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("this test has no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    return attempts


@pytest.mark.parametrize("name", ["library", "router", "splade", "colbert"])
def test_the_library_reaches_for_no_network(name, originals, settings, connections):
    assert Pipeline(originals[name], settings).one("a cat")
    assert not connections


@pytest.mark.parametrize("build", [retrievers.stanford, retrievers.routed, retrievers.language_reranker])
def test_every_file_that_the_library_reads_is_downloaded(build, tmp_path):
    folder = build(tmp_path / "model")
    files = [str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()]
    assert set(select_files(files, FileFilter("built-in", weights=True))) == set(files)


def add_adapter(folder, auto_class, **options):
    """Save a trained adapter beside the weights, and return the adapted network."""
    config = peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False, **options)
    adapted = peft.get_peft_model(auto_class.from_pretrained(folder), config).eval()
    with torch.no_grad():
        for weight in (each for each in adapted.parameters() if each.requires_grad):
            weight.add_(torch.randn_like(weight) / 4)
    adapted.save_pretrained(folder)
    edit(folder / "adapter_config.json", base_model_name_or_path="some/base")
    return adapted


def test_an_adapter_beside_an_embedder_is_applied(copy_of, originals, settings, connections):
    adapted = add_adapter(folder := copy_of("embedder"), transformers.AutoModel)
    theirs = SentenceTransformer(str(originals["embedder"]), device="cpu")
    base = encode(theirs, TEXTS[0])
    theirs[0].model = adapted.merge_and_unload()
    found = Pipeline(folder, settings).one(TEXTS[0])
    np.testing.assert_allclose(found, encode(theirs, TEXTS[0]), atol=1e-4)
    assert np.abs(found - base).max() > 0.01
    assert not connections


def test_an_adapter_beside_a_reranker_is_applied_with_its_head(copy_of, originals, settings):
    folder, pair = copy_of("reranker"), ["the cat", "a dog"]
    adapted = add_adapter(folder, transformers.AutoModelForSequenceClassification, task_type="SEQ_CLS")
    tokenizer = CrossEncoder(str(originals["reranker"]), device="cpu").tokenizer
    expected = adapted(**tokenizer(*pair, return_tensors="pt")).logits.item()
    assert Pipeline(folder, settings).one(pair, function_to_apply="none") == pytest.approx(expected, abs=1e-4)


def test_an_adapter_that_cannot_be_applied_is_refused(copy_of, settings, monkeypatch):
    add_adapter(folder := copy_of("embedder"), transformers.AutoModel)
    with monkeypatch.context() as patch:
        for module in (sentence_refusals, objections):
            patch.setattr(module, "find_spec", lambda name: None)
        with pytest.raises(LoadError, match=r"packages: \[peft\]"):
            Pipeline(folder, settings)
    weights = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    renamed = {name.replace("encoder", "other"): each.clone() for name, each in weights.items()}
    safetensors.torch.save_file(renamed, folder / "adapter_model.safetensors")
    with pytest.raises(LoadError, match=r"lacks weights.*lora"):
        Pipeline(folder, settings)
    for name in ("config.json", "model.safetensors"):
        (folder / name).unlink()
    edit(folder / "adapter_config.json", base_model_name_or_path=None)
    with pytest.raises(LoadError, match=r"names no base model: set spec\.base"):
        Pipeline(folder, settings)
