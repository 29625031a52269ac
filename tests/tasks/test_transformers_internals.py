"""Tests what Batchyard assumes about the internals of transformers."""

import subprocess
import sys

import onnx

from batchyard.engines.onnx import export
from batchyard.engines.onnx.export_store import ExportFolder
from tests.checkpoints import Pipeline, tiny_encoder
from tests.published import TIMM, folder

TIMM_ENABLED_LATE = """
import sys
from transformers import AutoConfig, AutoModel, TimmBackbone, TimmBackboneConfig, TimmWrapperModel
from batchyard.tasks.checkpoints.timm_import import enable_timm_in_transformers

enable_timm_in_transformers()
print(AutoConfig.from_pretrained(sys.argv[1]).id2label[0])
print(type(AutoModel.from_pretrained(sys.argv[1]).timm_model).__name__)
print(TimmBackbone(TimmBackboneConfig(backbone="resnet18")).channels)
"""


def test_timm_can_be_enabled_after_transformers_has_imported_its_wrappers():
    command = [sys.executable, "-c", TIMM_ENABLED_LATE, folder(TIMM)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert printed.splitlines() == ["tench, Tinca tinca", "ResNet", "[512]"]


def test_an_export_uses_plain_attention_and_then_restores_the_fused_form(tmp_path, settings, monkeypatch):
    recipe = Pipeline(tiny_encoder(tmp_path / "model"), settings).model._selector._config.recipe
    ((name, network),) = (networks := recipe.load()).items()
    monkeypatch.setattr(type(recipe), "load", lambda _: networks)
    draft = ExportFolder(tmp_path / "draft")
    assert export.build(recipe, draft, 1, "float32", reserve=lambda size: None).fault is None
    operators = {node.op_type for node in onnx.load(draft.graph(name)).graph.node}
    assert "Softmax" in operators and "IsNaN" not in operators
    (model,) = (each for each in network.children() if hasattr(each, "config"))
    assert model.config._attn_implementation == "sdpa"
