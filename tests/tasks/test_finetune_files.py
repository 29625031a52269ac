"""Tests the forms in which fine-tunes are saved: by sentence-transformers, as heads, and as variants."""

import json
import shutil

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from batchyard.errors import LoadError
from batchyard.tasks import loading
from batchyard.tasks.finetunes import fetching
from batchyard.tools.reference.command import EQUAL, run_reference_check
from tests.checkpoints import TEXTS, Pipeline, assert_same, encoded, picture, revision_of, write_json
from tests.tasks.adapters import Served, edit, expected_outputs, pretend_to_train, save_adapter, tiny_base

TEXT, WEIGHTS = TEXTS[3], "adapter_model.safetensors"
CLASSIFIER = transformers.AutoModelForSequenceClassification


@pytest.fixture
def base(tmp_path):
    return tiny_base(tmp_path / "base")


def assert_equals(served, library, base, sent=TEXT, atol=2e-4):
    found = served.outputs(sent if isinstance(sent, str | list) else encoded(sent))
    np.testing.assert_allclose(found, expected_outputs(library, base, sent), atol=atol)


def rewrite(file, change):
    tensors = change(safetensors.torch.load_file(file))
    safetensors.torch.save_file({name: each.clone() for name, each in tensors.items()}, file)


def sentence_model(base, pooling="mean", activation=None, **more):
    width = 16 * (1 if isinstance(pooling, str) else len(pooling))
    dense = modules.Dense(width, 6, activation_function=activation or torch.nn.GELU(), use_residual=True)
    steps = [modules.Transformer(str(base), max_seq_length=20), modules.Pooling(16, pooling, **more), dense]
    return SentenceTransformer(
        modules=[*steps, modules.Normalize()], prompts={"query": "query: "}, device="cpu"
    )


@pytest.mark.parametrize(
    "pooling", ["cls", ("max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")]
)
def test_an_adapter_of_sentence_transformers_gives_its_answers(tmp_path, base, settings, pooling):
    theirs = sentence_model(base, pooling, include_prompt=False)
    theirs.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", r=3))
    pretend_to_train(theirs)
    theirs.save(str(tmp_path / "adapter"))
    served, texts = Served(tmp_path / "adapter", settings, base), [TEXTS[0], TEXTS[1], TEXTS[5]]
    assert served.fetched.base and served.model.engine == "torch"
    for prompt_name in (None, "query"):
        expected = theirs.encode(texts, prompt_name=prompt_name)
        for found in served.alone_and_together(texts, prompt_name=prompt_name):
            np.testing.assert_allclose(found, expected, atol=1e-4)
    scores, vectors = served.one({"source_sentence": texts[0], "sentences": texts[1:]}), theirs.encode(texts)
    np.testing.assert_allclose(scores, vectors[1:] @ vectors[0], atol=1e-4)


def test_the_bases_modules_apply_to_an_embedder_and_not_to_a_classifier(tmp_path, base, settings):
    theirs = sentence_model(base, "cls")
    theirs.save(str(sentences := tmp_path / "sentences"))
    theirs[0].model = save_adapter(tmp_path / "embedder", base).merge_and_unload()
    found = Served(tmp_path / "embedder", settings, sentences).one(TEXTS[5], prompt_name="query")
    np.testing.assert_allclose(found, theirs.encode(TEXTS[5], prompt_name="query"), atol=1e-4)
    adapted = save_adapter(tmp_path / "classifier", base, "SEQ_CLS", 3)
    assert_equals(Served(tmp_path / "classifier", settings, sentences), adapted, base)


def test_an_adapter_of_a_cross_encoder_is_a_reranker(tmp_path, settings):
    base = tiny_base(tmp_path / "base", auto_class=CLASSIFIER, num_labels=1)
    theirs, pair = CrossEncoder(str(base), device="cpu"), ["the cat", "a dog sat"]
    theirs.add_adapter(peft.LoraConfig(task_type="SEQ_CLS", r=3))
    pretend_to_train(theirs)
    theirs.save(str(tmp_path / "adapter"))
    served = Served(tmp_path / "adapter", settings, base)
    assert served.fetched.base and served.checked.task == "text-ranking"
    assert served.one(pair) == pytest.approx(float(theirs.predict([pair])[0]), abs=1e-4)


def test_labels_come_from_beside_the_adapter_then_from_the_base(tmp_path, settings):
    base = tiny_base(tmp_path / "base", auto_class=CLASSIFIER, id2label={0: "no", 1: "yes"})

    def labels(folder):
        return sorted(each["label"] for each in Served(folder, settings, base).one(TEXT))

    save_adapter(two := tmp_path / "two", base, "SEQ_CLS", 2)
    save_adapter(three := tmp_path / "three", base, "SEQ_CLS", 3)
    assert (labels(two), labels(three)) == (["no", "yes"], ["LABEL_0", "LABEL_1", "LABEL_2"])
    for folder in (two, three):
        write_json(folder / "config.json", {"id2label": dict(enumerate("abc"))})
    assert labels(three) == ["a", "b", "c"]
    with pytest.raises(LoadError, match="names 3 labels, and its classifier has 2"):
        labels(two)


def test_a_full_config_takes_nothing_about_labels_from_the_base(tmp_path, settings):
    labels = {"id2label": {0: "no", 1: "yes"}, "problem_type": "multi_label_classification"}
    base = tiny_base(tmp_path / "base", auto_class=CLASSIFIER, **labels)
    save_adapter(folder := tmp_path / "adapter", base, "SEQ_CLS", 2)
    saved = json.loads((base / "config.json").read_text())
    write_json(folder / "config.json", {key: saved[key] for key in saved.keys() - {*labels, "label2id"}})
    scores = {each["label"]: each["score"] for each in Served(folder, settings, base).one(TEXT)}
    assert scores.keys() == {"LABEL_0", "LABEL_1"} and sum(scores.values()) == pytest.approx(1)


def test_new_labels_need_a_saved_classifier(tmp_path, settings):
    base = tiny_base(tmp_path / "base", "vit", auto_class=transformers.AutoModelForImageClassification)
    adapted = save_adapter(folder := tmp_path / "adapter", base, None, 3, target_modules=["q_proj"])
    adapted.config.save_pretrained(folder)
    with pytest.raises(LoadError, match="train again with 'classifier' in modules_to_save"):
        Served(folder, settings, base)


@pytest.mark.parametrize("form", ["bin", "float16", "bfloat16"])
def test_other_formats_of_weights(tmp_path, base, settings, form):
    save_adapter(folder := tmp_path / "adapter", base, "SEQ_CLS", 3)
    if form == "bin":
        torch.save(safetensors.torch.load_file(folder / WEIGHTS), folder / "adapter_model.bin")
        (folder / WEIGHTS).unlink()
    else:
        rewrite(folder / WEIGHTS, lambda saved: {key: saved[key].to(getattr(torch, form)) for key in saved})
    adapted = peft.PeftModel.from_pretrained(CLASSIFIER.from_pretrained(base, num_labels=3), folder)
    assert_equals(Served(folder, settings, base), adapted, base)


def test_an_adapter_in_a_config_map(tmp_path, base, settings):
    adapted = save_adapter(tmp_path / "adapter", base, "SEQ_CLS", 3)
    files = {file.name: file.read_bytes() for file in (tmp_path / "adapter").iterdir()}
    revision = revision_of("configmap://adapter@1", base=f"file://{base}")
    assert loading.resolve(revision, settings, lambda _: files).task == "text-classification"
    model = loading.model_factory(
        loading.fetch(revision, settings, lambda _: files, weights=True), settings
    )()
    ids = np.array(transformers.AutoTokenizer.from_pretrained(base).encode(TEXT))
    found = model.predict([model.item({"input_ids": ids}, {})])[0]["logits"]
    np.testing.assert_allclose(found, expected_outputs(adapted, base, TEXT), atol=2e-4)


def test_the_names_that_vit_had_in_transformers_4(tmp_path, settings):
    base, folder = tiny_base(tmp_path / "base", "vit"), tmp_path / "adapter"
    options = {"modules_to_save": ["classifier"], "target_modules": ["q_proj", "fc2"]}
    adapted = save_adapter(folder, base, None, 3, **options, alpha_pattern={"q_proj": 2})

    def old(name):
        name = name.replace(".layers.", ".encoder.layer.").replace("mlp.fc2", "output.dense")
        return name.replace("q_proj", "attention.query")

    rewrite(folder / WEIGHTS, lambda saved: {old(name): each for name, each in saved.items()})
    targets = {"target_modules": ["query", "output.dense"], "exclude_modules": ["attention.output.dense"]}
    edit(folder / "adapter_config.json", **targets, alpha_pattern={"query": 2})
    assert_equals(Served(folder, settings, base), adapted, base, picture())


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    "options",
    [
        {"fan_in_fan_out": True},
        {"modules_to_save": ["pooler"]},
        {"layers_to_transform": [1], "target_modules": ["value"]},
        *({"init_lora_weights": each} for each in ("gaussian", "orthogonal", "nora", "mica")),
    ],
    ids=str,
)
def test_options_that_leave_a_plain_sum_share_the_base(tmp_path, base, settings, options):
    adapted = save_adapter(tmp_path / "adapter", base, "SEQ_CLS", 3, **options)
    served = Served(tmp_path / "adapter", settings, base)
    assert served.fetched.base
    assert_equals(served, adapted, base)


VARIANTS = {
    "DoRA": {"use_dora": True},
    "bias is all": {"bias": "all"},
    "bias is lora_only": {"bias": "lora_only"},
    "lora_bias": {"lora_bias": True},
    "word_embeddings": {"target_modules": ["word_embeddings", "query"]},
    "trainable_token_indices": {"trainable_token_indices": [5, 6]},
    "LayerNorm": {"modules_to_save": ["LayerNorm"]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("task_type", ["SEQ_CLS", "FEATURE_EXTRACTION"])
@pytest.mark.parametrize("reason", VARIANTS)
def test_other_variants_run_alone(tmp_path, settings, reason, task_type):
    base, labels = tiny_base(tmp_path / "base", auto_class=CLASSIFIER), 3 if task_type == "SEQ_CLS" else None
    adapted = save_adapter(tmp_path / "adapter", base, task_type, labels, **VARIANTS[reason])
    served = Served(tmp_path / "adapter", settings, base)
    assert (served.model.engine, served.fetched.base) == ("library", None)
    assert reason in served.fetched.task.reason
    found = served.outputs(TEXT) if labels else served.one(TEXT)
    np.testing.assert_allclose(found, expected_outputs(adapted, base, TEXT), atol=2e-4)


def test_another_architecture_runs_alone_and_needs_peft(tmp_path, settings, monkeypatch):
    base = tiny_base(tmp_path / "base", "albert")
    adapted = save_adapter(tmp_path / "adapter", base, "SEQ_CLS", 3, target_modules=["query"])
    served = Served(tmp_path / "adapter", settings, base)
    assert "albert model do not share" in served.fetched.task.reason
    assert_equals(served, adapted, base)
    monkeypatch.setattr(fetching, "find_spec", lambda name: None)
    with pytest.raises(LoadError, match=r"albert.*packages: \[peft\]"):
        Served(tmp_path / "adapter", settings, base)


def test_another_task_runs_alone(tmp_path, base, settings):
    adapted = save_adapter(tmp_path / "adapter", base, "QUESTION_ANS", target_modules=["value"])
    adapted.merge_and_unload().save_pretrained(merged := shutil.copytree(base, tmp_path / "merged"))
    served, sent = Served(tmp_path / "adapter", settings, base), {"question": "a cat", "context": TEXTS[0]}
    assert "question-answering" in served.fetched.task.reason
    assert_same(served.one(sent), Pipeline(merged, settings).one(sent))


def save_head(folder, base, labels=3):
    model = CLASSIFIER.from_pretrained(base, id2label=dict(enumerate("abcde"[:labels]))).eval()
    pretend_to_train(model.classifier)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "modernbert"])
def test_a_checkpoint_with_the_bases_encoder_is_held_as_a_head(tmp_path, settings, model_type):
    base = tiny_base(tmp_path / "base", model_type)
    model, served = save_head(tmp_path / "head", base), Served(tmp_path / "head", settings, base)
    assert_equals(served, model, base)
    assert sorted(each["label"] for each in served.one(TEXT)) == ["a", "b", "c"]
    new_layers = 16 * 17 if model_type == "distilbert" else 0  # The others' are the base's.
    assert served.model.memory_bytes == 4 * (3 * 17 + new_layers)


def test_a_base_with_the_oldest_names_in_a_pickle(tmp_path, base, settings):
    model = save_head(tmp_path / "head", base)
    saved = safetensors.torch.load_file(base / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): saved[name]
        for name in saved
    }
    torch.save(old | {"embeddings.position_ids": torch.arange(50)[None]}, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    assert_equals(Served(tmp_path / "head", settings, base), model, base)


def test_a_checkpoint_with_another_encoder_is_refused(tmp_path, base, settings):
    save_head(folder := tmp_path / "head", base)
    name = "bert.encoder.layer.1.output.dense.bias"
    rewrite(folder / "model.safetensors", lambda saved: saved | {name: saved[name] + 1e-6})
    with pytest.raises(LoadError, match=r"layer\.1\.output\.dense\.bias differs: leave out spec\.base"):
        Served(folder, settings, base)
    edit(folder / "config.json", num_attention_heads=4)
    with pytest.raises(LoadError, match="sets num_attention_heads to 4, and the base's sets it to 2"):
        Served(folder, settings, base)


@pytest.mark.parametrize("kind", ["embedder", "classifier", "DoRA", "head"])
def test_the_reference_check(tmp_path, base, settings, capsys, kind):
    folder = tmp_path / "model"
    if kind == "head":
        save_head(folder, base)
    else:
        head = () if kind == "embedder" else ("SEQ_CLS", 3)
        save_adapter(folder, base, *head, use_dora=kind == "DoRA")
    spec = {"source": f"file://{folder}", "base": f"file://{base}", "engine": "torch"}
    document = {
        "apiVersion": "batchyard.dev/v1alpha1",
        "kind": "InferenceModel",
        "metadata": {"name": "tuned"},
        "spec": spec,
    }
    (tmp_path / "model.yaml").write_text(json.dumps(document))
    assert run_reference_check(str(tmp_path / "model.yaml"), None, [TEXT], "{}", settings) == EQUAL
    assert ("not shared" in capsys.readouterr().out) == (kind == "DoRA")
