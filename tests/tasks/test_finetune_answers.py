"""Tests that fine-tunes on a shared encoder give PEFT's answers, alone and in batches with their siblings."""

import numpy as np
import pytest
import transformers

from batchyard.tasks.finetunes.architectures import ARCHITECTURES
from tests.checkpoints import TEXTS, encoded, picture
from tests.tasks.adapters import Served, expected_outputs, only, save_adapter, tiny_base

SENTENCES = [TEXTS[0], TEXTS[1], TEXTS[5]]
PAIRS = [[TEXTS[0], TEXTS[3]], ["a", "the dog"]]
IMAGES = [picture("chelsea").resize((90, 60)), picture("astronaut").resize((50, 70))]


def text_adapters(model_type):
    """Return the options and the inputs of adapters that differ in task, rank, targets and head size."""
    first, *_, last = (name.rpartition(".")[2] for name in ARCHITECTURES[model_type].linears)
    patterns = {"rank_pattern": {first: 5}, "alpha_pattern": {rf"1\..*{first}": 3}}
    return [
        ({"target_modules": rf".*\.1\..*\.{first}", "r": 1}, SENTENCES),
        ({"r": 3, "use_rslora": True, **patterns}, SENTENCES),
        ({"task_type": "SEQ_CLS", "labels": 3, "r": 4}, SENTENCES + PAIRS),
        ({"task_type": "SEQ_CLS", "labels": 1, "target_modules": [first], "lora_alpha": 1}, PAIRS),
        ({"task_type": "TOKEN_CLS", "labels": 5, "target_modules": [last], "r": 70}, SENTENCES),
    ]


IMAGE_ADAPTERS = [
    ({"task_type": None, "labels": 3, "modules_to_save": ["classifier"]}, IMAGES),
    (
        {"task_type": None, "labels": 6, "modules_to_save": ["classifier"], "target_modules": ["v_proj"]},
        IMAGES,
    ),
    ({"r": 5}, IMAGES),
]


@pytest.mark.parametrize("engine", ["torch", "onnx"])
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_answers_equal_pefts_alone_and_mixed(tmp_path, settings, inline_export, model_type, engine):
    base, is_image = tiny_base(tmp_path / "base", model_type), model_type == "vit"
    itself = Served(base, settings, engine=engine, is_base=True)
    members = [(itself, transformers.AutoModel.from_pretrained(base), IMAGES if is_image else SENTENCES)]
    for at, (options, inputs) in enumerate(IMAGE_ADAPTERS if is_image else text_adapters(model_type)):
        adapted = save_adapter(tmp_path / str(at), base, **options)
        members.append((Served(tmp_path / str(at), settings, base, engine=engine), adapted, inputs))
    assert {(each.model.engine, each.fetched.base.id) for each, *_ in members} == {
        (engine, itself.fetched.base.id)
    }
    tasks = ["feature-extraction"] * 3 + ["text-classification", "text-ranking", "token-classification"]
    if is_image:
        tasks = ["image-feature-extraction", *["image-classification"] * 2, "image-feature-extraction"]
    assert [each.checked.task for each, *_ in members] == tasks
    items, expected = [], []
    for served, library, inputs in members:
        for sent in inputs:
            expected.append(expected_outputs(library, base, sent))
            items.append(served.item(encoded(sent) if is_image else sent))
            alone = only(served.wrapped.predict(items[-1:])[0])
            np.testing.assert_allclose(alone, expected[-1], atol=5e-4)
    for found, right in zip(members[2][0].wrapped.predict(items), expected, strict=True):
        np.testing.assert_allclose(only(found), right, atol=5e-4)
    exports = list(settings.cache_dir.glob("engines/*/verdict.json"))
    assert len(exports) == (engine == "onnx")
    for served, *_ in members:
        served.model.close()
