"""`question-answering`: finds the span of a context that answers a question.

The network gives each token two logits: one for starting the answer, and one for ending it. The best span is
the one with the highest sum. A context that is too long for the model is read whole, in overlapping windows
that each repeat the question, and the spans of all windows compete with each other.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from batchyard.authoring import Item, Request
from batchyard.engines.interface import Tensors
from batchyard.errors import InvalidInput, LoadError
from batchyard.tasks.base.batching import collate, join_rows
from batchyard.tasks.base.parameters import check_names, read_count, read_flag
from batchyard.tasks.descriptor import FormField, Implementation, InputKind, SampleRequest, Task
from batchyard.tasks.text.processor import TextProcessor
from batchyard.tasks.text.token_classification import TokenClassificationModel
from batchyard.tasks.text.tokenizer import Tokenizer, record_tokens, replace_surrogates

TASK = Task(
    name="question-answering",
    # The architectures that are left out need more than two texts, such as an image, a table or a layout.
    architecture=r"^(?!Blip|LayoutLM|Lilt|Lxmert|MarkupLM|Splinter|Tapas|Vilt|VisualBert)"
    r"\w+ForQuestionAnswering(Simple)?$",
    implementations=(
        Implementation(
            "text.question_answering:QuestionAnsweringProcessor",
            "text.question_answering:QuestionAnsweringModel",
            families=("text",),
        ),
    ),
    inputs=(
        InputKind(
            "Question and context",
            (FormField("Question", "text", "question"), FormField("Context", "text", "context")),
        ),
    ),
    answer="spans",
    sample=SampleRequest({"question": "Where did Ada live?", "context": "Ada Lovelace lived in London."}),
    other_samples=(SampleRequest({"question": "Who", "context": "Ada"}),),
    comparison="spans",
)

MAX_CHARACTERS = 100_000
"""The most characters in a question, and in a context."""
MAX_WINDOWS = 1000
MAX_TOP_K = 100
DEFAULT_OVERLAP = 128
"""How many tokens of the context two neighbouring windows share, unless `doc_stride` says otherwise."""

_COUNTS = ("top_k", "max_answer_len", "max_question_len", "max_seq_len")
_FLAGS = ("align_to_words", "handle_impossible_answer")
_OUTPUTS = ("start_logits", "end_logits")

_Spans = dict[tuple[int, int], float]
"""The logit of each span of characters, by its start and end."""


class _EncodedPair:
    """A question and a whole context as tokens, from which windows can be cut."""

    def __init__(self, tokenizer: Tokenizer, question: str, context: str) -> None:
        # A model that pads on the left, as XLNet does, was trained with the context first.
        context_first = tokenizer.library.padding_side == "left"
        texts = [context, question] if context_first else [question, context]
        encoding = tokenizer.encode(texts, return_offsets_mapping=True)
        self._tokens = {
            name: encoding[name][0] for name in ("input_ids", "token_type_ids") if name in encoding
        }
        tokenizer.refuse_unknown(*self._tokens.values())

        parts = encoding.sequence_ids(0)
        positions = [index for index, part in enumerate(parts) if part == (0 if context_first else 1)]
        if not positions:
            raise InvalidInput("the context is empty")
        if (1 if context_first else 0) not in parts:
            raise InvalidInput("the question is empty")
        self._context = slice(positions[0], positions[-1] + 1)
        self.context_start, self.context_length = positions[0], len(positions)
        self.other_length = len(parts) - len(positions)
        """The number of tokens that every window repeats: the question's, and the special ones."""
        self.offsets: list[tuple[int, int]] = encoding["offset_mapping"][0][self._context]
        self._words: list[int] = encoding.word_ids(0)[self._context]
        ends_with_cls = self._tokens["input_ids"][-1] == tokenizer.library.cls_token_id
        self.no_answer_position = -1 if ends_with_cls else 0
        """The position in each window of the token that a model points at when it finds no answer."""

    def window(self, start: int, length: int) -> dict[str, list[int]]:
        """Return the tokens of the pair, with only a part of the context."""
        first, end = self._context.start, self._context.stop
        part = slice(first + start, min(first + start + length, end))
        return {name: ids[:first] + ids[part] + ids[end:] for name, ids in self._tokens.items()}

    def word_offsets(self) -> list[tuple[int, int]]:
        """Return, for each token of the context, the offsets of the whole word that it belongs to."""
        words: dict[int, tuple[int, int]] = {}
        for word, (start, end) in zip(self._words, self.offsets, strict=True):
            words[word] = words[word][0] if word in words else start, end
        return [words[word] for word in self._words]


class QuestionAnsweringProcessor(TextProcessor):
    def warm(self) -> None:
        if not self.tokenizer.library.is_fast:
            raise LoadError(
                "the checkpoint's tokenizer cannot tell where its tokens lie: give it a tokenizer.json"
            )

    def preprocess(self, request: Request) -> Mapping[str, ArrayLike]:
        parameters = request.parameters
        _check_parameters(parameters, self.tokenizer.limit)
        whole_question, context = _read_inputs(request.inputs)
        question = whole_question
        if max_tokens := read_count(parameters, "max_question_len"):
            question = self.tokenizer.first_tokens(question, max_tokens)
        pair = _EncodedPair(self.tokenizer, question, context)
        starts, length = _plan_windows(pair, parameters, self.tokenizer.limit)
        windows = [pair.window(start, length) for start in starts]

        lengths = [len(window["input_ids"]) for window in windows]
        record_tokens(request, sum(lengths), was_truncated=question != whole_question)
        request.state.update(
            context=context,
            offsets=pair.word_offsets() if parameters.get("align_to_words") else pair.offsets,
            starts=list(starts),
            window_length=length,
            lengths=lengths,
            context_start=pair.context_start,
            other_length=pair.other_length,
            no_answer_position=pair.no_answer_position,
        )
        if len(windows) == 1:  # An item of one row is batched with others, and needs no steps.
            return {name: np.array(ids, np.int32) for name, ids in windows[0].items()}
        tensors: Tensors = {}
        for name in windows[0]:
            tensors |= join_rows(name, [window[name] for window in windows])
        return tensors

    def postprocess(self, request: Request, outputs: Mapping[str, NDArray[Any]]) -> Any:
        state, parameters = request.state, request.parameters
        top_k = read_count(parameters, "top_k") or 1
        logits = np.stack([outputs[name] for name in _OUTPUTS]).astype(np.float64)
        rows = np.split(logits, np.cumsum(state["lengths"])[:-1], axis=1)
        no_answer = min((row[:, state["no_answer_position"]] for row in rows), key=np.sum)

        spans: _Spans = {}
        token_logits = np.full((2, len(state["offsets"])), -np.inf)
        for index, (start, row) in enumerate(zip(state["starts"], rows, strict=True)):
            window = row[:, state["context_start"] :][:, : row.shape[1] - state["other_length"]]
            for span, logit in _window_answers(request, index, window, top_k).items():
                spans[span] = max(logit, spans.get(span, logit))
            covered = token_logits[:, start : start + window.shape[1]]
            np.maximum(covered, window, out=covered)

        if parameters.get("handle_impossible_answer") or not spans:
            spans[0, 0] = no_answer.sum()
        # One softmax over the whole context, with each token counted once, puts all windows on one scale.
        normalizer = np.logaddexp.reduce(np.column_stack([token_logits, no_answer]), axis=1).sum()
        answers = [
            {
                "answer": state["context"][start:end],
                "score": float(np.exp(spans[start, end] - normalizer)),
                "start": start,
                "end": end,
            }
            for start, end in sorted(spans, key=spans.__getitem__, reverse=True)[:top_k]
        ]
        return answers if top_k > 1 else answers[0]


def _read_inputs(sent: object) -> tuple[str, str]:
    names = ("question", "context")
    if not (isinstance(sent, dict) and sent.keys() == set(names)):
        raise InvalidInput('send a question and its context as {"inputs": {"question": "…", "context": "…"}}')
    for name in names:
        if not isinstance(sent[name], str):
            raise InvalidInput(f"the {name} must be a string")
        if len(sent[name]) > MAX_CHARACTERS:
            raise InvalidInput(
                f"the {name} may have {MAX_CHARACTERS:,} characters, and has {len(sent[name]):,}"
            )
        if not sent[name].strip():
            raise InvalidInput(f"the {name} is empty")
    return replace_surrogates(sent["question"]), replace_surrogates(sent["context"])


def _check_parameters(parameters: Mapping[str, Any], limit: int) -> None:
    check_names(parameters, (*_COUNTS, "doc_stride", *_FLAGS))
    for name in _FLAGS:
        read_flag(parameters, name)
    maximums = {"top_k": MAX_TOP_K, "max_seq_len": limit}
    for name in _COUNTS:
        if (value := read_count(parameters, name)) and value > maximums.get(name, value):
            raise InvalidInput(f"{name} may be {maximums[name]} at most")
    read_count(parameters, "doc_stride", minimum=0)


def _plan_windows(pair: _EncodedPair, parameters: Mapping[str, Any], limit: int) -> tuple[range, int]:
    """Return where each window starts among the context's tokens, and how many of them a window holds."""
    window = read_count(parameters, "max_seq_len") or limit
    room = window - pair.other_length
    if pair.context_length <= room:
        return range(1), room
    if room < window / 4:
        raise InvalidInput(
            f"the question takes {pair.other_length} of a window's {window} tokens, which leaves too few for "
            "the context: shorten it, or set max_question_len"
        )
    overlap, max_overlap = read_count(parameters, "doc_stride", minimum=0), room * 3 // 4
    if overlap is None:
        overlap = min(DEFAULT_OVERLAP, room // 2)
    elif overlap > max_overlap:
        raise InvalidInput(f"doc_stride may be {max_overlap} at most, with this question and this window")
    starts = range(0, pair.context_length - overlap, room - overlap)
    if len(starts) > MAX_WINDOWS:
        raise InvalidInput(
            f"the context needs {len(starts):,} windows, and may have {MAX_WINDOWS:,}: "
            "send it in parts, or lower doc_stride"
        )
    return starts, room


def _window_answers(request: Request, index: int, window: NDArray[Any], top_k: int) -> _Spans:
    """Return at least the `top_k` best spans of characters in one window, if it has that many."""
    state, max_length = request.state, read_count(request.parameters, "max_answer_len")
    start, offsets, count = state["starts"][index], state["offsets"], 2 * top_k + 20
    while True:  # Many spans of tokens may cover the same characters, so the search may have to widen.
        best = list(_best_spans(window[0], window[1], count, max_length))
        candidates = [
            (logit, offsets[start + first][0], offsets[start + last][1])
            for logit, first, last in best
            if not _may_be_cut(start + first, start + last, index, state["starts"], state["window_length"])
        ]
        spans = _distinct_spans(state["context"], candidates)
        if len(spans) >= top_k or len(best) < count:
            return spans
        count *= 4


def _may_be_cut(first: int, last: int, index: int, starts: Sequence[int], length: int) -> bool:
    """Return whether a span touches its window's edge, and the next window on that side holds all of it.

    The model cannot see that an answer goes on past the edge, so the other window must judge that span.
    """
    if index + 1 < len(starts) and last == starts[index] + length - 1 and first > starts[index + 1]:
        return True
    return index > 0 and first == starts[index] and last < starts[index - 1] + length - 1


def _best_spans(
    start_logits: NDArray[Any], end_logits: NDArray[Any], count: int, max_length: int | None
) -> Iterator[tuple[float, int, int]]:
    """Yield the `count` best spans of one window, each as its logit, its first token and its last token."""
    width = min(max_length or len(end_logits), len(end_logits))
    # Row i is a view of the logits of the tokens at which a span that starts at token i may end.
    ends = sliding_window_view(np.pad(end_logits, (0, width - 1), constant_values=-np.inf), width)
    # Only the starts whose own best spans are the best can begin one, so no full table of spans is needed.
    firsts = np.argsort(-(start_logits + ends.max(axis=1)), kind="stable")[:count]
    sums = start_logits[firsts, None] + ends[firsts]
    for index in np.argsort(-sums, axis=None, kind="stable")[:count]:
        row, distance = divmod(int(index), width)
        if np.isfinite(sums[row, distance]):
            yield float(sums[row, distance]), int(firsts[row]), int(firsts[row]) + distance


def _distinct_spans(context: str, candidates: list[tuple[float, int, int]]) -> _Spans:
    """Return the highest logit of each span of characters, with white space trimmed from its ends."""
    spans: _Spans = {}
    for logit, start, end in candidates:
        while start < end and context[start].isspace():
            start += 1
        while start < end and context[end - 1].isspace():
            end -= 1
        if start < end:
            spans[start, end] = max(logit, spans.get((start, end), logit))
    return spans


class QuestionAnsweringModel(TokenClassificationModel):
    networks = __name__

    def join(self, item: Item, rows: Sequence[Tensors]) -> Tensors:
        """Put the windows' logits end to end. Postprocess splits them again by their lengths."""
        return {name: np.concatenate([row[name] for row in rows]) for name in _OUTPUTS}


def load(path: Path, trusted: bool, precision: str) -> dict[str, Any]:
    """Build the network. The imports are here because workers import this module, and must not load torch."""
    from transformers import AutoModelForQuestionAnswering

    from batchyard.tasks.networks.pretrained import load_pretrained
    from batchyard.tasks.networks.text_classifier import TextClassifier

    model = load_pretrained(AutoModelForQuestionAnswering, path, trusted, precision)
    return {"text": TextClassifier(model, _OUTPUTS)}


def samples(path: Path, trusted: bool) -> dict[str, list[Tensors]]:
    """Return real pairs of several lengths, because some networks find the question by its special tokens."""
    tokenizer = Tokenizer.within_positions(path, None, trusted)
    question, sentence = TASK.sample.inputs["question"], TASK.sample.inputs["context"]
    pair = _EncodedPair(tokenizer, question, " ".join([sentence] * 60))

    def row(length: int) -> Tensors:
        window = pair.window(0, min(length, tokenizer.limit - pair.other_length))
        return {name: np.array(ids) for name, ids in window.items()}

    return {"text": [collate(list(map(row, lengths))) for lengths in ((12, 7), (3,), (30, 28, 21), (300,))]}
