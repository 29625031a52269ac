"""Tests checkpoints that have a configuration and an ONNX graph, but no weights for transformers."""

import shutil

import onnx
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from batchyard.errors import InvalidInput, LoadError
from batchyard.sources.file_filter import FileFilter, select_files
from batchyard.tasks import loading
from batchyard.tasks.text.modes import MODE, TextMode
from batchyard.tools.check import first_difference
from tests.checkpoints import (
    Pipeline,
    least_cosine,
    no_files,
    photo,
    revision_of,
    tiny_classifier,
    tiny_clip,
    tiny_encoder,
    write_json,
)
from tests.published import MINILM, folder

pytestmark = pytest.mark.filterwarnings("ignore")  # The exporter has many.

TEXTS = ["a cat", "a photo of a dog and a cat", "dog"]
TOKENS = ("input_ids", "attention_mask", "token_type_ids")


class ByPosition(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors):
        result = dict(self.model(**dict(zip(self.inputs, tensors, strict=True))))
        result["sentence_embedding"] = result.get("pooler_output")
        return tuple(result[name] for name in self.outputs)


def exported(source, outputs, inputs=TOKENS, varying=(0, 1), external=False):
    """Return a copy of a checkpoint with a graph in place of its weights."""
    copy = shutil.copytree(source, source.with_name("copy"), ignore=shutil.ignore_patterns("*.safetensors"))
    (architecture,) = transformers.AutoConfig.from_pretrained(source).architectures
    model = getattr(transformers, architecture).from_pretrained(source, attn_implementation="eager")
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])
    samples = {"pixel_values": torch.rand(2, 3, 32, 32), "pixel_mask": torch.ones(2, 64, 64).long()}
    samples |= {name: mask.clone() for name in TOKENS}
    (graph := copy / "onnx/model.onnx").parent.mkdir()
    torch.onnx.export(
        ByPosition(model, inputs, outputs).eval(),
        tuple(samples[name] for name in inputs),
        graph,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes={name: {axis: f"axis{axis}" for axis in varying} for name in inputs},
        dynamo=False,
    )
    if external:
        onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="model.onnx_data")
    return copy


@pytest.mark.parametrize(
    ("architecture", "outputs", "inputs"),
    [
        ("BertModel", ["pooler_output", "last_hidden_state"], TEXTS),
        ("BertForSequenceClassification", ["logits"], [{"text": "a", "text_pair": each} for each in TEXTS]),
        ("BertForTokenClassification", ["logits"], TEXTS),
        (
            "BertForQuestionAnswering",
            ["start_logits", "end_logits"],
            [{"question": "a", "context": each} for each in TEXTS],
        ),
    ],
)
def test_a_graph_answers_as_the_weights_that_it_came_from(architecture, outputs, inputs, tmp_path, settings):
    source = tiny_encoder(tmp_path / "model", architecture)
    ours = Pipeline(exported(source, outputs, external=True), settings, engine="auto")
    expected = Pipeline(source, settings).batch(inputs)
    assert all(expected)
    for answers in ours.alone_and_together(inputs):
        assert first_difference(answers, expected) is None
    assert (ours.model.engine, ours.model.optimizing) == ("onnx", False)
    assert ours.model.memory_bytes >= ours.fetched.memory_bytes > 0


def test_a_graph_that_pools_gives_its_own_vector(tmp_path, settings):
    source = tiny_encoder(tmp_path / "model")
    ours = Pipeline(exported(source, ["last_hidden_state", "sentence_embedding"]), settings)
    tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXTS, padding=True, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(source)(**tokens).pooler_output
    assert first_difference(ours.batch(TEXTS), expected.tolist()) is None
    with pytest.raises(InvalidInput, match="gives no vector for each"):
        ours.one("a cat", **{MODE: TextMode.PER_TOKEN})


def test_a_pair_is_refused_if_the_graph_takes_no_token_types(tmp_path, settings):
    source = tiny_encoder(tmp_path / "model", "BertForSequenceClassification")
    ours = Pipeline(exported(source, ["logits"], TOKENS[:2]), settings)
    assert first_difference(ours.batch(TEXTS), Pipeline(source, settings).batch(TEXTS)) is None
    with pytest.raises(InvalidInput, match="cannot tell two texts apart"):
        ours.one({"text": "a", "text_pair": "cat"})


def test_a_detectors_graph_gets_a_mask_of_the_size_that_it_takes(tmp_path, settings):
    source = tmp_path / "model"
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_indices=[1])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 4}
    torch.manual_seed(0)
    config = transformers.DetrConfig(backbone_config=backbone, **sizes)
    transformers.DetrForObjectDetection(config).save_pretrained(source)
    processor = {"image_processor_type": "DetrImageProcessor", "size": {"height": 32, "width": 32}}
    write_json(source / "preprocessor_config.json", processor)
    copy = exported(source, ["logits", "pred_boxes"], ("pixel_values", "pixel_mask"), varying=(0,))
    ours, expected = (Pipeline(each, settings).one(photo(), threshold=0) for each in (copy, source))
    assert len(ours) == 4
    assert [each["score"] for each in ours] == pytest.approx([each["score"] for each in expected], abs=1e-3)


def test_an_image_encoder_needs_its_pooled_output(tmp_path, settings):
    source = tiny_classifier(tmp_path / "model")
    transformers.ViTModel.from_pretrained(source).save_pretrained(source)
    with pytest.raises(LoadError, match="does not return pooler_output"):
        Pipeline(exported(source, ["last_hidden_state"], ("pixel_values",), varying=(0,)), settings)


def test_an_image_classifiers_graph_answers_as_its_weights(tmp_path, settings):
    source, photos = tiny_classifier(tmp_path / "model"), [photo("chelsea"), photo("coffee"), photo("camera")]
    ours = Pipeline(exported(source, ["logits"], ("pixel_values",), varying=(0,)), settings)
    assert first_difference(ours.batch(photos), Pipeline(source, settings).batch(photos)) is None


@pytest.mark.parametrize(
    ("architecture", "outputs", "options", "fields", "message"),
    [
        ("BertForMaskedLM", ["logits"], {}, {}, "model.onnx does not return last_hidden_state"),
        ("BertForMaskedLM", ["logits"], {}, {"task": "token-classification"}, "ForTokenClassification"),
        ("BertModel", ["last_hidden_state"], {"inputs": TOKENS[:1]}, {}, "takes no attention_mask"),
        ("BertModel", ["last_hidden_state"], {"varying": (0,)}, {}, "only in the shape"),
        ("BertModel", ["last_hidden_state"], {}, {"precision": "bfloat16"}, "leave out precision"),
    ],
)
def test_a_graph_that_computes_something_else_is_refused(
    architecture, outputs, options, fields, message, tmp_path, settings
):
    copy = exported(tiny_encoder(tmp_path / "model", architecture), outputs, **options)
    with pytest.raises(LoadError, match=message):
        Pipeline(copy, settings, **fields)


def test_a_task_that_cannot_use_a_graph_says_so_at_the_check(tmp_path, settings):
    copy = exported(tiny_encoder(tmp_path / "model", "BertForMaskedLM"), ["logits"])
    with pytest.raises(LoadError, match=r"only ONNX weights \(onnx/model.onnx\)"):
        loading.resolve(revision_of(copy, task="sparse-embedding"), settings, no_files)


def test_clip_cannot_use_a_graph_either(tmp_path, settings):
    (tiny_clip(tmp_path) / "model.safetensors").rename(tmp_path / "model.onnx")
    with pytest.raises(LoadError, match="only ONNX weights"):
        loading.resolve(revision_of(tmp_path), settings, no_files)


def test_only_the_full_graph_is_downloaded_and_only_if_there_are_no_other_weights():
    wanted = ["config.json", "onnx/model.onnx", "onnx/model.onnx_data"]
    files, weights = [*wanted, "onnx/model_quantized.onnx"], FileFilter("built-in", weights=True)
    assert select_files(files, weights) == wanted
    assert select_files([*files, "model.safetensors"], weights) == ["config.json", "model.safetensors"]


def test_a_published_export_gives_the_vectors_of_its_original(settings):
    ours = Pipeline("hf://Xenova/all-MiniLM-L6-v2", settings, engine="auto")
    expected = SentenceTransformer(folder(MINILM), device="cpu").encode(TEXTS)
    for vectors in ours.alone_and_together(TEXTS):
        assert least_cosine(vectors, expected) > 0.9999
