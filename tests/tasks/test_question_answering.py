"""Tests extractive question answering against the model's own logits, and through `InferenceClient`."""

from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from huggingface_hub.errors import HfHubHTTPError
from sentence_transformers import SentenceTransformer

from batchyard import InvalidInput, Request
from batchyard.engines.onnx import export_store
from batchyard.errors import LoadError
from batchyard.messages import TRUNCATED
from batchyard.settings import Settings
from batchyard.tasks import catalog
from tests.checkpoints import WORDS, Pipeline, assert_same, tiny_encoder
from tests.published import SQUAD, folder, pinned
from tests.stacks import refusal, resource, save, serving

pytestmark = pytest.mark.usefixtures("inline_export")

FACT = "The lighthouse keeper was called Marguerite Okonkwo."
FILLER = "The river runs past the old mill, and the fields lie quiet in the autumn rain. "
KEEPER = "What was the lighthouse keeper called?"
PAIRS = [
    ("What's my name?", "My name is Clara and I live in Berkeley."),
    ("Where did Zoë fly?", "🚀 In 日本語 class, Zoë said that she flew to São Paulo.\n\nIt rained."),
    ("Who?", "Ada"),
    (
        "Why did the bridge close?",
        "The bridge closed because the engineers who had inspected its northern pier in the spring found "
        "deep cracks in the concrete and rust on nearly all of the steel cables.",
    ),
    (KEEPER, FILLER * 25 + FACT),  # This nearly fills the model's 512 tokens.
]


def asking(question, context):
    return {"question": question, "context": context}


class Reference:
    """Scores every span of every window by brute force, with the library's own model and windows."""

    def __init__(self, checkpoint):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.model = transformers.AutoModelForQuestionAnswering.from_pretrained(checkpoint).eval()

    def windows(self, question, context, length, overlap):
        options = {"truncation": "only_second", "max_length": length, "stride": overlap}
        return self.tokenizer(question, context, return_overflowing_tokens=True, **options)

    @torch.inference_mode()
    def ranked(self, question, context, length=512, overlap=128, longest=512):
        """Return each span once, best first. Its score is a softmax over its window's context and [CLS]."""
        windows, spans = self.windows(question, context, length, overlap), []
        for row, encoding in enumerate(windows.encodings):
            names = [name for name in self.tokenizer.model_input_names if name in windows]
            outputs = self.model(**{name: torch.tensor([windows[name][row]]) for name in names})
            starts, ends = outputs.start_logits[0], outputs.end_logits[0]
            inside = [index for index, part in enumerate(encoding.sequence_ids) if part == 1]
            total = starts[[0, *inside]].logsumexp(0) + ends[[0, *inside]].logsumexp(0)
            starts, ends, total, offsets = starts.tolist(), ends.tolist(), total.item(), encoding.offsets
            # A span at an edge is left to the neighbouring window, if it lies strictly inside that one.
            cut = set()
            if row > 0:
                cut |= {(inside[0], last) for last in inside[: max(overlap - 1, 0)]}
            if row + 1 < len(windows.encodings):
                cut |= {(first, inside[-1]) for first in inside[len(inside) - overlap + 1 :]}
            spans += [
                (starts[first] + ends[last], total, offsets[first][0], offsets[last][1])
                for first in inside
                for last in inside
                if 0 <= last - first < longest and (first, last) not in cut
            ]
        best = {}
        for logit, total, start, end in sorted(spans, reverse=True)[:500]:
            score = torch.tensor(logit - total).exp().item()
            best.setdefault(
                (start, end), {"answer": context[start:end], "score": score, "start": start, "end": end}
            )
        return list(best.values())


def positions(answers):
    return [(each["start"], each["end"]) for each in answers]


@pytest.fixture(scope="module")
def reference():
    return Reference(folder(SQUAD))


@pytest.fixture(scope="module")
def squad(tmp_path_factory):
    settings = Settings(cache_dir=tmp_path_factory.mktemp("cache"), device="cpu", threads=1)
    return Pipeline(pinned(SQUAD), settings)


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    return tiny_encoder(tmp_path_factory.mktemp("tiny"), "BertForQuestionAnswering")


@pytest.fixture
def tiny(tiny_folder, settings):
    return Pipeline(tiny_folder, settings)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    model = resource("squad", source=pinned(SQUAD), engine="torch")
    with serving(save(tmp_path_factory.mktemp("squad") / "models.yaml", model), preload_torch=True) as stack:
        yield stack


def words(count):
    return " ".join(WORDS[(index * index + index // 7) % len(WORDS)] for index in range(count))


def test_the_answer_is_the_models_own_best_span(squad, reference):
    expected = [reference.ranked(*pair)[0] for pair in PAIRS]
    assert [each["answer"] for each in expected[:3]] == ["Clara", "São Paulo", "Ada"]
    assert squad.checked.task == "question-answering"
    for found in squad.alone_and_together([asking(*pair) for pair in PAIRS]):
        print(f"score difference: {assert_same(found, expected):.1e}")


@pytest.mark.parametrize("longest", [None, 1, 3])
def test_top_k_gives_the_best_spans_of_the_allowed_length(squad, reference, longest):
    found = squad.one(asking(*PAIRS[3]), top_k=5, max_answer_len=longest)
    assert_same(found, reference.ranked(*PAIRS[3], longest=longest or 512)[:5])


@pytest.mark.parametrize("before", [0, 27, 52], ids=["start", "middle", "end"])
def test_an_answer_is_found_anywhere_in_a_long_context(squad, reference, before):
    context = FILLER * before + f"{FACT} " + FILLER * (52 - before)
    found = squad.one(asking(KEEPER, context))
    assert found["answer"] == context[found["start"] : found["end"]] == "Marguerite Okonkwo"
    assert positions([found]) == positions(reference.ranked(KEEPER, context)[:1])
    assert 0.5 < found["score"] <= 1


@pytest.mark.parametrize("engine", ["torch", "onnx"])
def test_windows_with_token_types_match_the_library_on_both_engines(engine, tiny_folder, settings):
    ours, theirs = Pipeline(tiny_folder, settings, engine=engine), Reference(tiny_folder)
    for counts in ((1, 43), (44, 200)):  # Items of one window and items of several are never in one batch.
        expected = [positions(theirs.ranked("the cat", words(count), 48, 9)[:4]) for count in counts]
        inputs = [asking("the cat", words(count)) for count in counts]
        for found in ours.alone_and_together(inputs, top_k=4, doc_stride=9):
            assert list(map(positions, found)) == expected
    assert ours.model.engine == engine


@pytest.mark.parametrize(("length", "overlap"), [(48, 0), (48, 32), (20, 5), (7, 1)])
def test_windows_are_the_librarys_so_every_token_is_read(length, overlap, tiny, tiny_folder):
    theirs = Reference(tiny_folder)
    for count in range(44, 130):
        request = Request(asking("a cat", words(count)), {"max_seq_len": length, "doc_stride": overlap})
        tensors = tiny.before.preprocess(request)
        expected = theirs.windows("a cat", words(count), length, overlap)
        for name in ("input_ids", "token_type_ids"):
            assert tensors[name].tolist() == [token for row in expected[name] for token in row]
        assert TRUNCATED not in request.state


def test_an_answer_that_crosses_a_windows_edge_is_returned_whole(squad):
    contexts = [FILLER + "so " * shift + f"{FACT} " + FILLER * 2 for shift in range(24)]
    found = [squad.one(asking(KEEPER, each), max_seq_len=48, doc_stride=18)["answer"] for each in contexts]
    assert set(found) == {"Marguerite Okonkwo"}


def test_a_span_at_a_windows_edge_loses_to_the_whole_one_however_sure_the_model_is(tiny):
    request = Request(asking("a", "the cat the cat the cat the cat"), {"max_seq_len": 10, "doc_stride": 4})
    tiny.before.preprocess(request)
    # Each window is [CLS] a [SEP], six tokens and [SEP]. The second one starts at the context's third token.
    starts, ends = torch.zeros(2, 2, 10)
    starts[0, 3 + 4] = ends[0, 3 + 5] = 9
    starts[1, 3 + 2] = ends[1, 3 + 4] = 8
    outputs = {"start_logits": starts.flatten().numpy(), "end_logits": ends.flatten().numpy()}
    assert tiny.after.postprocess(request, outputs)["answer"] == "the cat the"


def test_top_k_is_met_when_many_spans_cover_the_same_words(squad):
    sent = asking("What is my name?", "My name is Okonkwoziqxvwzqkjxqzvwkq.")
    assert len(set(positions(squad.one(sent, align_to_words=True, top_k=15)))) == 15


def test_an_answer_may_be_widened_to_whole_words(squad):
    sent = asking("What is my name?", "My name is Okonkwo.")
    assert squad.one(sent, max_answer_len=1)["answer"] != "Okonkwo"
    answers = squad.one(sent, max_answer_len=1, align_to_words=True, top_k=3)
    assert answers[0]["answer"] == "Okonkwo" and len(set(positions(answers))) == 3


def test_no_answer_wins_only_if_it_is_allowed(tiny):
    request = Request(asking("a", "the cat"))
    tiny.before.preprocess(request)
    logits = torch.tensor([9.0, 0, 0, 1, 2, 0]).numpy()  # The tokens are [CLS] a [SEP] the cat [SEP].
    outputs = {"start_logits": logits, "end_logits": logits}
    assert tiny.after.postprocess(request, outputs)["answer"] == "cat"
    request.parameters = {"handle_impossible_answer": True}
    assert_same(
        tiny.after.postprocess(request, outputs), {"answer": "", "score": 0.9975, "start": 0, "end": 0}
    )


def test_a_model_that_pads_on_the_left_gets_the_context_first(tmp_path, settings):
    tiny_encoder(tmp_path, "BertForQuestionAnswering")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, padding_side="left")
    tokenizer.save_pretrained(tmp_path)
    ours = Pipeline(tmp_path, settings)
    tensors = ours.before.preprocess(Request(asking("a", "the cat")))
    assert tensors["input_ids"].tolist() == tokenizer("the cat", "a")["input_ids"]
    answers = ours.one(asking("a", "the cat"), top_k=9)
    assert {each["answer"] for each in answers} == {"the", "cat", "the cat"}


@pytest.mark.parametrize(
    ("sent", "parameters", "message"),
    [
        ("a cat", {}, "send a question and its context"),
        (b"a cat", {}, "send a question and its context"),
        ({"question": "a"}, {}, "send a question and its context"),
        (asking("a", "a") | {"hint": "a"}, {}, "send a question and its context"),
        (asking("a", ["a"]), {}, "the context must be a string"),
        (asking(" ", "a"), {}, "the question is empty"),
        (asking("\0", "a"), {}, "the question is empty"),
        (asking("a", ""), {}, "the context is empty"),
        (asking("a", "\0"), {}, "the context is empty"),
        (asking("a", "a" * 100_001), {}, "may have 100,000 characters, and has 100,001"),
        (asking("a", "a " * 40_000), {}, "windows, and may have 1,000"),
        (asking(words(40), words(40)), {}, "the question takes 43 of a window's 48 tokens"),
        (asking("a", "a"), {"max_seq_len": 2}, "the question takes 4 of a window's 2 tokens"),
        (asking("a", "a"), {"max_seq_len": 49}, "max_seq_len may be 48 at most"),
        (asking("a", words(99)), {"doc_stride": 34}, "doc_stride may be 33 at most"),
        (asking("a", "a"), {"doc_stride": -1}, "0 or more"),
        (asking("a", "a"), {"top_k": 0}, "1 or more"),
        (asking("a", "a"), {"top_k": 101}, "top_k may be 100 at most"),
        (asking("a", "a"), {"align_to_words": 1}, "true or false"),
        (asking("a", "a"), {"truncate": True}, "unknown parameter 'truncate'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why(sent, parameters, message, tiny):
    with pytest.raises(InvalidInput) as caught:
        tiny.one(sent, **parameters)
    assert message in str(caught.value)


def test_other_checkpoints_keep_their_task_and_a_missing_head_is_refused(tiny_folder, tmp_path, settings):
    SentenceTransformer(str(tiny_folder), device="cpu").save(str(tmp_path / "sentences"))
    assert Pipeline(tmp_path / "sentences", settings).checked.task == "feature-extraction"
    assert len(Pipeline(tiny_folder, settings, task="feature-extraction").one("a cat")) == 16
    with pytest.raises(LoadError, match="lacks weights that this task needs: qa_outputs"):
        Pipeline(tiny_encoder(tmp_path / "plain"), settings, task="question-answering")


@pytest.mark.parametrize("edited", ["question_answering.py", "text_classifier.py"])
def test_an_edit_to_the_networks_code_changes_the_exports_key(edited, tiny, monkeypatch):
    recipe = tiny.model._selector._config.recipe
    before, read_bytes = export_store.fingerprint(recipe), Path.read_bytes
    monkeypatch.setattr(export_store, "_code", export_store._code.__wrapped__)
    assert export_store.fingerprint(recipe) == before
    monkeypatch.setattr(Path, "read_bytes", lambda file: read_bytes(file) + b"#" * (file.name == edited))
    assert export_store.fingerprint(recipe) != before


def test_inference_client_gets_one_answer_or_a_list(stack, reference):
    client = InferenceClient(f"{stack.base_url}".rstrip("/") + "/models/squad")
    expected = reference.ranked(*PAIRS[0])
    assert_same(dict(client.question_answering(*PAIRS[0])), expected[0])
    assert_same(list(map(dict, client.question_answering(*PAIRS[0], top_k=3))), expected[:3])
    options = {"doc_stride": 128, "max_seq_len": 384, "max_question_len": 64, "max_answer_len": 15}
    flags = {"align_to_words": True, "handle_impossible_answer": False}
    found = client.question_answering(KEEPER, FILLER * 60 + FACT, **options, **flags)
    assert found.answer == "Marguerite Okonkwo"
    with pytest.raises(HfHubHTTPError, match="the context is empty") as caught:
        client.question_answering("Who?", "")
    assert caught.value.response.status_code == 422


def test_a_list_may_mix_short_and_long_contexts_and_only_a_shortened_question_is_marked(stack):
    sample = catalog.TASKS["question-answering"].sample.inputs
    response = stack.ask([sample, asking(KEEPER, FILLER * 60 + FACT)], "squad")
    assert [each["answer"] for each in response.json()] == ["London", "Marguerite Okonkwo"]
    assert "batchyard-truncated" not in response.headers
    assert "batchyard-truncated" in stack.ask(sample, "squad", parameters={"max_question_len": 2}).headers
    assert refusal(stack.ask("Who?", "squad"))[:2] == (422, "invalid_input")


def test_half_an_emoji_does_not_shift_the_offsets(squad):
    found = squad.one(asking("Who wrote it?", "\ud83d Ada wrote it."))
    assert (found["answer"], found["start"]) == ("Ada", 2)
