"""The base class of the models that sentence-transformers loads and runs."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec
import numpy as np

from batchyard.authoring import Item
from batchyard.engines.interface import Tensors
from batchyard.engines.selection import EngineConfig
from batchyard.errors import InvalidInput
from batchyard.tasks.base.batching import CALL_LIMITS, LENGTHS, split_by_length
from batchyard.tasks.base.library_model import LibraryModel
from batchyard.tasks.base.parameters import read_count
from batchyard.tasks.checkpoints.config import as_load_error
from batchyard.tasks.checkpoints.sentence_modules import ROLES, LibraryClass
from batchyard.tasks.text import inspection
from batchyard.tasks.text.input_types import read_purpose
from batchyard.tasks.text.library import loader
from batchyard.tasks.text.library.processor import INSPECTED, IS_LONG, unpack
from batchyard.tasks.text.modes import MODE, TextMode

if TYPE_CHECKING:
    from batchyard.tasks.text.library.route import Route

_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class TextOptions:
    """What the texts of one call to the library must have in common."""

    role: str | None = None
    prompt: str = ""
    truncation_side: str | None = None
    may_truncate: bool = True
    document_tokens: int | None = None
    per_token: bool = False


@dataclass(frozen=True)
class TextRow:
    """One text or one pair, which the library turns into one result."""

    texts: tuple[str, ...]
    options: TextOptions


class SentenceLibraryModel(LibraryModel):
    """Runs texts through one class of sentence-transformers.

    Texts share a call only if they have the same options, and only if padding is known not to change the
    answer. An item with a list of texts, or with a very long one, runs in steps, so that other work can go
    between the calls. Every result also has the number of `tokens` that were read, and whether the input was
    `truncated`.
    """

    library = "batchyard.tasks.text.library.route"
    library_class: ClassVar[LibraryClass]
    texts_per_row: ClassVar[int] = 1
    max_call_tokens: ClassVar[int] = CALL_LIMITS["cuda"].tokens

    def __init__(self, engine_config: EngineConfig, fixed_size: bool) -> None:
        self._routes: dict[str | None, Route] = {}
        super().__init__(engine_config, fixed_size)
        limits = CALL_LIMITS[engine_config.device]
        self._limits = replace(limits, tokens=min(limits.tokens, self.max_call_tokens))
        self._usual_role = self._first_working_role()

    def load(self, engine_config: EngineConfig, dtype: Any) -> Any:
        return loader.load(self.library_class, engine_config, dtype)

    def call(self, inputs: list[Any], route: "Route", **arguments: Any) -> list[Tensors]:
        """Pass the inputs and the arguments to the library, and return each input's outputs."""
        raise NotImplementedError

    def predict(self, batch: Sequence[Item]) -> list[Tensors]:
        return list(map(self._inspect, batch)) if INSPECTED in batch[0] else super().predict(batch)

    def run(self, batch: Sequence[Item]) -> list[Tensors]:
        rows = [self._rows(item) for item in batch]
        results = iter(self._run_rows([row for each in rows for row in each]))
        return [_join(item, [next(results) for _ in each]) for item, each in zip(batch, rows, strict=True)]

    def runs_in_steps(self, names: Collection[str]) -> bool:
        return LENGTHS in names or IS_LONG in names

    def steps(self, batch: Sequence[Item]) -> Iterator[list[Tensors | None]]:
        """Do about one call's work at each step, on the shortest items first."""
        if INSPECTED in batch[0]:
            for item in batch:
                yield [self._inspect(item) if each is item and not item.ended else None for each in batch]
            return
        rows = [self._rows(item) for item in batch]
        order = sorted(range(len(batch)), key=lambda index: batch[index]["texts"].size)
        waiting = deque((index, row) for index in order for row in rows[index])
        done: list[list[Tensors]] = [[] for _ in batch]
        while waiting:
            part, spent = [], 0
            while waiting and spent < self._limits.tokens:
                index, row = waiting.popleft()
                if not batch[index].ended:
                    part.append((index, row))
                    spent += 2 + sum(map(len, row.texts)) // _CHARACTERS_PER_TOKEN
            if not part:
                return
            step: list[Tensors | None] = [None] * len(batch)
            results = self.checked(self._run_rows([row for _, row in part]))
            for (index, _), outputs in zip(part, results, strict=True):
                done[index].append(outputs)
                if len(done[index]) == len(rows[index]):
                    step[index] = _join(batch[index], done[index])
            yield step

    def close(self) -> None:
        self._routes.clear()
        super().close()

    def _inspect(self, item: Item) -> Tensors:
        options, sent = self._options(item), msgspec.json.decode(item[INSPECTED].tobytes())
        route = self.route_for(options.role or self._usual_role)
        return inspection.answer(sent, item.parameters, route.tokenizer, route.facts, options.prompt)

    def _rows(self, item: Item) -> list[TextRow]:
        texts, options, size = unpack(item), self._options(item), self.texts_per_row
        return [TextRow(tuple(texts[at : at + size]), options) for at in range(0, len(texts), size)]

    def _options(self, item: Item) -> TextOptions:
        parameters = item.parameters
        name = parameters.get("prompt_name")
        prompt = self.network.prompts.get(name or self.network.default_prompt_name) or ""
        role = name or read_purpose(parameters)
        return TextOptions(
            role=role if role in ROLES and self.texts_per_row == 1 else None,
            prompt=item["prompt"].tobytes().decode() if "prompt" in item else prompt,
            truncation_side=(parameters.get("truncation_direction") or "").lower() or None,
            may_truncate=parameters.get("truncate") is not False,
            document_tokens=read_count(parameters, "max_tokens_per_doc"),
            per_token=parameters.get(MODE) == TextMode.PER_TOKEN,
        )

    def _run_rows(self, rows: Sequence[TextRow]) -> list[Tensors]:
        groups = defaultdict[TextOptions, list[tuple[str, ...]]](list)
        for row in rows:
            groups[row.options].append(row.texts)
        results = {options: iter(self._run_alike(texts, options)) for options, texts in groups.items()}
        return [next(results[row.options]) for row in rows]

    def _run_alike(self, rows: Sequence[tuple[str, ...]], options: TextOptions) -> list[Tensors]:
        route, results = self.route_for(options.role), dict[int, Tensors]()
        chosen = route.arguments | (route.per_token_arguments() if options.per_token else {})
        if most := options.document_tokens:
            rows = [(query, route.cutter.first_tokens(document, most)) for query, document in rows]
        with route.cutter.truncating(options.truncation_side):
            inputs = [route.as_input(texts, options.prompt) for texts in rows]
            lengths, truncated = zip(*(route.measure(each, options.prompt) for each in inputs), strict=True)
            if any(truncated) and not options.may_truncate:
                limit = lengths[truncated.index(True)]
                raise InvalidInput(
                    f"the text is over this model's {limit} tokens: shorten it, or set truncate"
                )
            calls = (
                split_by_length(lengths, self._limits) if route.may_pad else [[at] for at in range(len(rows))]
            )
            for call in calls:
                real = sum(lengths[at] for at in call)
                self.on_tokens(real, len(call) * lengths[call[0]] - real)
                arguments = {"batch_size": len(call), "show_progress_bar": False, **chosen}
                found = self.call([inputs[at] for at in call], route, prompt=options.prompt, **arguments)
                for at, outputs in zip(call, found, strict=True):
                    results[at] = outputs | {
                        "tokens": np.array(lengths[at]),
                        "truncated": np.array(truncated[at]),
                    }
        return [results[at] for at in range(len(rows))]

    def route_for(self, role: str | None) -> "Route":
        from batchyard.tasks.text.library.route import Route

        if role not in self._routes:
            self._routes[role] = Route(self.network, role)
        return self._routes[role]

    def _first_working_role(self) -> str | None:
        """Answer one input, because the library finds a bad template or module only when it runs.

        A checkpoint may have no route for some roles, so one that works is enough. Raises LoadError.
        """
        errors = []
        for role in (None, *ROLES) if self.texts_per_row == 1 else (None,):
            prompt = self.network.prompts.get(role or self.network.default_prompt_name) or ""
            try:
                self._run_alike([("a",) * self.texts_per_row], TextOptions(role, prompt))
                return role
            except Exception as error:
                errors.append(error)
        with as_load_error("model"):
            raise errors[0]


def _join(item: Item, rows: Sequence[Tensors]) -> Tensors:
    """Stack the outputs of an item that has a list of texts."""
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]} if LENGTHS in item else rows[0]
