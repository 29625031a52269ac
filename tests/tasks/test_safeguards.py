"""Tests the guards against wrong answers and crashes that a GPU would cause. They all run on a CPU."""

import math

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from batchyard import InvalidInput, Item, Request
from batchyard.engines.device_choice import choose_device
from batchyard.engines.interface import Recipe
from batchyard.engines.pytorch.warmup import warm_engine
from batchyard.errors import LoadError, ModelError
from batchyard.system import hardware
from batchyard.tasks.audio import whisper
from batchyard.tasks.audio.ctc import CtcModel
from batchyard.tasks.base.batching import CALL_LIMITS
from batchyard.tasks.text.embedding_model import PerTokenModel
from tests.checkpoints import TEXTS, Pipeline, assert_same, least_cosine, tiny_encoder, write_json
from tests.published import SHORT_SPEECH, WHISPER, folder
from tests.stacks import model_pool, refusal, resource, save, serving

DOG = 7
"""The id of the word "dog" in `tiny_encoder`'s vocabulary."""


def edit_weights(checkpoint, name, index, value):
    file = checkpoint / "model.safetensors"
    weights = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(file).items()}
    weights[name][index] = value
    safetensors.torch.save_file(weights, file, {"format": "pt"})
    return checkpoint


def with_extra_token(checkpoint):
    """Teach the tokenizer a token for which the model has no embedding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.add_tokens(["zebra"])
    tokenizer.save_pretrained(checkpoint)
    return checkpoint


def tiny_whisper(path):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig.from_pretrained(folder(WHISPER), d_model=16, **sizes)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder(WHISPER), max_length=8)
    model.save_pretrained(path)
    for part in (transformers.AutoTokenizer, transformers.AutoFeatureExtractor):
        part.from_pretrained(folder(WHISPER)).save_pretrained(path)
    return path


def tiny_ctc(path):
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        vocab_size=5, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, conv_dim=(8,) * 7
    )
    transformers.Wav2Vec2ForCTC(config).save_pretrained(path)
    write_json(path / "vocab.json", {"<pad>": 0, "<s>": 1, "</s>": 2, "<unk>": 3, "|": 4})
    transformers.Wav2Vec2CTCTokenizer(path / "vocab.json").save_pretrained(path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    root = tmp_path_factory.mktemp("faulty")
    text = with_extra_token(tiny_encoder(root / "text"))
    checkpoints = [
        edit_weights(text, "embeddings.word_embeddings.weight", DOG, math.inf),
        edit_weights(tiny_whisper(root / "whisper"), "model.decoder.layer_norm.bias", 0, math.nan),
        edit_weights(tiny_ctc(root / "ctc"), "lm_head.bias", 4, math.inf),
        tiny_encoder(root / "one-type", "BertForSequenceClassification", type_vocab_size=1),
    ]
    models = [
        resource(each.name, source=f"file://{each}", engine="torch", pool="shared") for each in checkpoints
    ]
    with serving(save(root / "models.yaml", model_pool(), *models), preload_torch=True) as stack:
        yield stack


def assert_not_finite(response):
    status, code, message = refusal(response)
    assert (status, code) == (500, "model_error")
    assert "NaN or infinite in float32: check its weights" in message


def test_a_text_whose_vector_is_not_finite_fails_alone(stack, callers):
    responses = list(callers.map(lambda text: stack.ask(text, "text"), ["a cat", "a dog"] * 4))
    for good, bad in zip(responses[::2], responses[1::2], strict=True):
        assert good.status_code == 200 and np.isfinite(good.json()).all()
        assert_not_finite(bad)


@pytest.mark.parametrize("name", ["whisper", "ctc"])
def test_speech_whose_scores_are_not_finite_is_an_error_and_not_a_transcript(stack, name):
    assert_not_finite(stack.post(f"/models/{name}", content=SHORT_SPEECH.read_bytes()))


def test_an_overflow_in_float16_advises_a_wider_precision(tmp_path, settings):
    edit_weights(tiny_encoder(tmp_path), "embeddings.word_embeddings.weight", (DOG, 0), 1e6)
    assert np.isfinite(Pipeline(tmp_path, settings).one("a dog")).all()
    with pytest.raises(ModelError, match="in float16: set precision to bfloat16 or float32"):
        Pipeline(tmp_path, settings, precision="float16").one("a dog")


def test_t5_in_float16_keeps_its_output_projections_in_float32(tmp_path, settings):
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=99, d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    model = transformers.T5EncoderModel(config)
    for block in model.encoder.block:  # As in published T5s, these layers' outputs overflow float16.
        block.layer[-1].DenseReluDense.wo.weight.data *= 1e5
    model.save_pretrained(tiny_encoder(tmp_path))

    half = Pipeline(tmp_path, settings, precision="float16")
    dtypes = {name: each.dtype for name, each in half.model._selector.engine.networks.named_parameters()}
    assert [dtype for name, dtype in dtypes.items() if ".wo." in name] == [torch.float32] * 2
    assert {dtype for name, dtype in dtypes.items() if ".wo." not in name} == {torch.float16}
    assert least_cosine(half.batch(TEXTS), Pipeline(tmp_path, settings).batch(TEXTS)) >= 0.9999


def test_a_token_or_a_token_type_with_no_embedding_is_refused(stack):
    status, code, message = refusal(stack.ask("a zebra", "text"))
    assert (status, code) == (422, "invalid_input") and "no embedding for the token 'zebra'" in message

    status, code, message = refusal(stack.ask({"text": "a", "text_pair": "cat"}, "one-type"))
    assert (status, code) == (422, "invalid_input") and "no embedding for the second text" in message
    assert stack.answer("a cat", "one-type")


@pytest.mark.parametrize(
    ("architecture", "sent", "parameters"),
    [
        ("BertModel", {"source_sentence": "a", "sentences": ["a", "zebra"]}, {}),
        ("BertForSequenceClassification", ["a", "zebra"], {}),
        ("BertForTokenClassification", "a zebra", {}),
        ("BertForTokenClassification", "a cat " * 50 + "zebra", {"stride": 4}),
    ],
    ids=["comparison", "pair", "tokens", "windows"],
)
def test_every_way_of_sending_text_refuses_an_unknown_token(
    architecture, sent, parameters, tmp_path, settings
):
    pipeline = Pipeline(with_extra_token(tiny_encoder(tmp_path, architecture)), settings)
    with pytest.raises(InvalidInput, match="no embedding for the token 'zebra'"):
        pipeline.one(sent, **parameters)


@pytest.mark.parametrize("pad_id", [None, -1, 99, 0])
def test_a_classifier_pads_with_a_token_that_has_an_embedding(pad_id, tmp_path, settings):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_embd=16, n_layer=1, n_head=2, vocab_size=99, initializer_range=0.5, pad_token_id=pad_id
    )
    model = transformers.GPT2ForSequenceClassification(config).eval()
    model.save_pretrained(tiny_encoder(tmp_path))
    tokenizer = transformers.BertTokenizer.from_pretrained(tmp_path)
    pipeline = Pipeline(tmp_path, settings)
    expected = []
    for text in TEXTS[:4]:
        tokens = pipeline.before.preprocess(Request(text))
        assert tokens["input_ids"].tolist() == tokenizer(text)["input_ids"]
        logits = model(**{name: torch.tensor(ids[None]).long() for name, ids in tokens.items()}).logits
        expected.append(logits.softmax(1).max().item())
    assert_same([labels[0]["score"] for labels in pipeline.batch(TEXTS[:4])], expected)


@pytest.mark.parametrize(
    ("room_in_beams", "beams", "sizes"),
    [(100, 2, [4, 1]), (5, 2, [2, 2, 1]), (5, 1, [4, 1]), (1, 2, [1] * 5)],
)
def test_whisper_takes_only_as_many_windows_as_its_cache_allows(
    room_in_beams, beams, sizes, tmp_path, settings, monkeypatch
):
    pipeline, calls = Pipeline(tiny_whisper(tmp_path), settings), []
    one_beam = 2 * (1500 + 448) * 16 * 4  # A key and a value for each position, of 16 float32 numbers each.
    monkeypatch.setattr(whisper, "MAX_CACHE_BYTES", room_in_beams * one_beam)
    run_network = pipeline.model.run_network

    def record(network, inputs):
        if "features" in inputs:  # Otherwise it resumes a call that has paused.
            calls.append(len(inputs["features"]))
        return run_network(network, inputs)

    monkeypatch.setattr(pipeline.model, "run_network", record)
    tensors = pipeline.before.preprocess(Request(SHORT_SPEECH.read_bytes(), {"num_beams": beams}))
    assert len(pipeline.model.predict([Item(tensors) for _ in range(5)])) == 5
    assert calls == sizes


@pytest.mark.parametrize(
    ("model", "build"),
    [(whisper.WhisperModel, tiny_whisper), (CtcModel, tiny_ctc), (PerTokenModel, tiny_encoder)],
)
def test_a_network_that_is_never_exported_can_be_warmed_up_in_float16(model, build, tmp_path):
    """Only a GPU's warm-up runs the samples of such a network."""
    engine = warm_engine("model", Recipe(model.networks, build(tmp_path)), "cpu", "auto", 1)
    assert {each.dtype for each in engine.networks.parameters()} == {torch.float16}


def test_the_cache_of_whisper_large_would_overflow_a_24_gb_card_without_the_cap():
    one_beam = whisper.beam_bytes({"decoder_layers": 32, "d_model": 1280}, "float16")
    one_window = one_beam * whisper.DEFAULT_BEAMS
    assert one_window < whisper.MAX_CACHE_BYTES < 24e9 < one_window * CALL_LIMITS["cuda"].windows


def test_torchs_own_reason_for_seeing_no_gpu_is_reported(monkeypatch):
    def fail():
        raise RuntimeError("the driver is too old")

    monkeypatch.setattr(hardware, "has_cuda_driver", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", fail)
    with pytest.raises(LoadError, match=r"built for CUDA 13\.0, sees no GPU: the driver is too old"):
        choose_device("cuda", "auto")
    assert choose_device("auto", "auto") == "cpu"
