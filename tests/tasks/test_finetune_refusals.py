"""Tests that an adapter which cannot be served is refused when it is checked, with what to do about it."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from batchyard.errors import LoadError
from batchyard.sources.fetcher import SourceFetcher
from batchyard.tasks import loading
from batchyard.tasks.finetunes import bases
from batchyard.tasks.finetunes.adapter_config import named_base
from batchyard.tasks.finetunes.encoder import OPEN_ENCODERS
from tests.checkpoints import no_files, revision_of
from tests.tasks.adapters import Served, edit, save_adapter, tiny_base

QUERY = "base_model.model.bert.encoder.layer.0.attention.self.query"
A, B, CLASSIFIER = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight", "base_model.model.classifier.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    base = tiny_base(tmp_path_factory.mktemp("refusals") / "base")
    save_adapter(base.with_name("adapter"), base, "SEQ_CLS", 3, target_modules=["query", "value"])
    return base


@pytest.fixture
def adapter(base, tmp_path):
    return shutil.copytree(base.with_name("adapter"), tmp_path / "adapter")


def check(adapter, settings, base=None, **fields):
    fields |= {"base": f"file://{base}"} if base else {}
    return loading.resolve(revision_of(adapter, **fields), settings, no_files)


def change_tensors(adapter, changes):
    file = adapter / "adapter_model.safetensors"
    tensors = safetensors.numpy.load(file.read_bytes()) | changes
    file.write_bytes(
        safetensors.numpy.save({name: each for name, each in tensors.items() if each is not None})
    )


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3', and only LORA.*merge_and_unload"),
        ({"peft_type": "PROMPT_TUNING"}, "PROMPT_TUNING.*custom model"),
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA, which changes the base's weights: save it with"),
        ({"init_lora_weights": "olora"}, "OLoRA"),
        ({"init_lora_weights": "corda"}, "CorDA"),
        ({"init_lora_weights": "loftq"}, "LoftQ.*: merge"),
        ({"init_lora_weights": "novel"}, "init_lora_weights to novel"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "sets layer_replication"),
        ({"target_parameters": ["dense.weight"]}, "sets target_parameters"),
        ({"use_novelty": True}, "sets use_novelty, which is not supported"),
        ({"r": 4}, "the rank 4, but its weights have the rank 2"),
        ({"lora_alpha": "big"}, "the alpha 'big'"),
        ({"target_modules": ["query"]}, "value, which is not among the target_modules"),
        ({"exclude_modules": ["value"]}, "value, .*copy both files"),
        ({"exclude_modules": r"bert\..*\.1\..*"}, r"layer\.1.*copy both files"),
        ({"layers_to_transform": 0}, r"layer\.1.*copy both files"),
        ({"target_modules": "all-linear"}, r"no factors for bert.*key.*spec\.base"),
        ({"rank_pattern": {"(": 2}}, "configuration cannot be loaded"),
    ],
)
def test_settings(adapter, base, settings, changes, message):
    edit(adapter / "adapter_config.json", **changes)
    with pytest.raises(LoadError, match=message):
        check(adapter, settings, base)


def test_an_unknown_setting_that_is_off_is_accepted(adapter, base, settings):
    edit(adapter / "adapter_config.json", use_novelty=False, novelty_config=None)
    assert check(adapter, settings, base).base == f"file://{base}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({A: None, B: None}, r"no factors for bert\.encoder\.layer\.0\.attention\.self\.query"),
        ({B: None}, "no matching lora_A and lora_B"),
        ({A: ones(2, 8)}, r"maps 8 values to 16, and the base's maps 16 to 16: set spec\.base"),
        ({A.replace(".0.", ".7."): ones(2, 16)}, r"layer\.7.*has no such module"),
        ({"base_model.model.adapter.weight": ones(2)}, r"has adapter\.weight"),
        ({"base_model.model.qa_outputs.weight": ones(2, 16)}, "which the head of this task does not use"),
        ({CLASSIFIER: None}, r"lacks classifier\.weight"),
        ({"base_model.model.bert.embeddings.word_embeddings.weight": ones(99, 16)}, "for 99 tokens"),
    ],
)
def test_tensors(adapter, base, settings, changes, message):
    change_tensors(adapter, changes)
    with pytest.raises(LoadError, match=message):
        check(adapter, settings, base)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({A: ones(2, 16) * np.nan}, "lora_A.weight has values that are NaN or infinite"),
        ({B: ones(16, 2) * 3e38}, "lora_B.weight has values that are NaN or infinite"),
        ({CLASSIFIER: ones(3, 16) * np.inf}, "classifier.weight has values that are NaN or infinite"),
        ({CLASSIFIER: ones(3, 8)}, "classifier must take 16 values"),
        ({A: np.ones((2, 16), np.int8)}, "as I8"),
    ],
)
def test_values_are_refused_before_the_base_is_opened(adapter, base, settings, monkeypatch, changes, message):
    change_tensors(adapter, changes)
    monkeypatch.setattr(OPEN_ENCODERS, "acquire", lambda *_: pytest.fail("the base was opened"))
    with pytest.raises(LoadError, match=message):
        Served(adapter, settings, base)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "is not a safetensors file"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data.replace(b'"shape"', b'"shapf"'), "damaged header"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_damaged_file(adapter, base, settings, damage, message):
    file = adapter / "adapter_model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(LoadError, match=message):
        check(adapter, settings, base)


def test_missing_and_surplus_files(adapter, base, settings):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    (adapter / "adapter_model.bin").write_bytes(b"PK\3\4 not an archive")
    with pytest.raises(LoadError, match=r"adapter_model\.bin is damaged"):
        check(adapter, settings, base)
    (adapter / "adapter_model.bin").unlink()
    with pytest.raises(LoadError, match=r"no adapter_model\.safetensors"):
        check(adapter, settings, base)
    shutil.copy(base / "model.safetensors", adapter)
    with pytest.raises(LoadError, match="full weights beside its adapter"):
        check(adapter, settings, base)


def test_a_base_that_is_missing_or_does_not_fit(adapter, base, settings, tmp_path):
    with pytest.raises(LoadError, match=r"is not a hub id.*set spec\.base"):
        check(adapter, settings)
    faults = {
        r"spec\.base cannot be used: .* does not exist": tmp_path / "absent",
        "has an adapter of its own": adapter,
        "a distilbert model, has no such module": tiny_base(tmp_path / "other", "distilbert"),
        r"neither the adapter nor its base has pooler\.dense\.weight.*modules_to_save": tmp_path
        / "no-pooler",
    }
    file = shutil.copytree(base, tmp_path / "no-pooler") / "model.safetensors"
    saved = safetensors.numpy.load(file.read_bytes())
    file.write_bytes(safetensors.numpy.save({name: saved[name] for name in saved if "pooler" not in name}))
    for message, wrong in faults.items():
        with pytest.raises(LoadError, match=message):
            check(adapter, settings, wrong)


def test_a_task_that_does_not_suit_the_head(adapter, base, settings):
    with pytest.raises(LoadError, match="cannot do token-classification"):
        check(adapter, settings, base, task="token-classification")
    edit(adapter / "adapter_config.json", task_type=None)
    with pytest.raises(LoadError, match=r"no task_type.*set spec\.task"):
        check(adapter, settings, base)
    assert check(adapter, settings, base, task="text-classification").task == "text-classification"


@pytest.mark.parametrize(
    ("name", "revision", "source"),
    [
        ("org/name", None, "hf://org/name"),
        ("org/name", "v1.0", "hf://org/name@v1.0"),
        ("bert-base-uncased", None, "hf://google-bert/bert-base-uncased"),
        *((name, None, None) for name in (None, "", "/data/base", "./base", "base", "a/b/c", "C:\\base")),
    ],
)
def test_the_base_that_an_adapter_names(name, revision, source):
    saved = {"base_model_name_or_path": name, "revision": revision}
    if source:
        assert named_base(saved) == source
    else:
        with pytest.raises(LoadError, match=r"set spec\.base"):
            named_base(saved)


def test_a_named_base_is_fixed_to_a_commit_and_asked_for_once(adapter, base, settings, monkeypatch):
    inspect, fetch, asked = SourceFetcher.inspect, SourceFetcher.fetch, []

    def inspect_hub(self, source, *more):
        if not source.startswith("hf://"):
            return inspect(self, source, *more)
        asked.append(source)
        return inspect(self, f"file://{base}", *more)._replace(source="hf://org/name@commit")

    def fetch_hub(self, source, *more):
        return base if source == "hf://org/name@commit" else fetch(self, source, *more)

    monkeypatch.setattr(SourceFetcher, "inspect", inspect_hub)
    monkeypatch.setattr(SourceFetcher, "fetch", fetch_hub)
    edit(adapter / "adapter_config.json", base_model_name_or_path="org/name", revision="v1")
    assert {check(adapter, settings).base for _ in range(3)} == {"hf://org/name@commit"}
    assert asked == ["hf://org/name@v1"]
    monkeypatch.setattr(bases, "REMEMBERED_SECONDS", 0)
    check(adapter, settings)
    assert len(asked) == 2


def test_missing_factors(adapter, base, settings, tmp_path):
    with pytest.raises(LoadError, match=r"no factors for bert\.encoder\.layer\.2.*spec\.base"):
        check(adapter, settings, tiny_base(tmp_path / "deeper", num_hidden_layers=4))
    saved = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    change_tensors(adapter, {name: None for name in saved if "lora_" in name})
    with pytest.raises(LoadError, match="no factors for"):
        check(adapter, settings, base)


@pytest.mark.parametrize("task_type", ["SEQ_CLS", "FEATURE_EXTRACTION"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": r"bert\..*query|encoder\..*value"},
        {"target_modules": r"encoder\..*value|.*pooler\.dense"},
        {"exclude_modules": r"bert\.encoder\.layer\.0\..*"},
        {"target_modules": ["dense"], "exclude_modules": ["attention.output.dense"]},
        {"target_modules": ["key"], "layers_to_transform": 0, "layers_pattern": "layer"},
        {"target_modules": ["key", "encoder.layer.0.output.dense"], "layers_to_transform": [1]},
    ],
)
def test_the_modules_that_peft_chose_are_accepted(base, settings, tmp_path, task_type, options):
    save_adapter(tmp_path / "adapter", base, task_type, **options)
    assert check(tmp_path / "adapter", settings, base).task


@pytest.mark.parametrize("names_base", [True, False])
def test_a_trainers_output_folder(adapter, base, settings, tmp_path, names_base):
    for step in (90, 100):
        shutil.copytree(adapter, tmp_path / "run" / f"checkpoint-{step}")
    with pytest.raises(LoadError, match=r"point source at one.*checkpoint-100"):
        check(tmp_path / "run", settings, base if names_base else None)


@pytest.mark.parametrize("prefix", ["0.model.", "0.auto_model."])
def test_an_adapter_around_a_whole_sentence_transformer(adapter, base, settings, prefix):
    change_tensors(adapter, {A: None, A.replace("bert.", prefix): ones(2, 16)})
    with pytest.raises(LoadError, match="add_adapter"):
        check(adapter, settings, base)
