"""The types that describe a built-in task. They are plain data, so every process may import them."""

import json
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

Family = Literal["sentence-transformers", "text", "image"]
"""A broad kind of checkpoint: one with a modules.json, one with a vocabulary, or any other."""

Comparison = Literal[
    "json", "labels", "spans", "boxes", "transcript", "ranking", "vectors", "segments", "depth", "prediction"
]
"""A rule by which two revisions' answers are compared. `answer_comparison` implements each."""


@dataclass(frozen=True)
class FormField:
    """One control of the console's form. Fields with the same label share a control, and keep its value."""

    label: str
    control: Literal["text", "lines", "comma-list", "image", "audio"]
    """`lines` and `comma-list` make a list of strings. `image` and `audio` upload a file."""
    key: str | None = None
    """The name under which the value is sent, or None if the value is the whole input."""


@dataclass(frozen=True)
class InputKind:
    """One form of input that a task accepts. The console offers it under `label`."""

    label: str
    fields: tuple[FormField, ...]
    """The parts of the request's `inputs`."""
    parameters: tuple[FormField, ...] = ()
    """The parameters that deserve a control of their own."""


TEXT = InputKind("Text", (FormField("Text", "text"),))
TEXT_PAIR = InputKind(
    "Pair", (FormField("Text", "text", "text"), FormField("Second text, or document", "text", "text_pair"))
)
SENTENCES = InputKind(
    "Compare",
    (FormField("Text", "text", "source_sentence"), FormField("Sentences, one a line", "lines", "sentences")),
)
IMAGE = InputKind("Picture", (FormField("Picture", "image"),))
_CANDIDATE_LABELS = FormField("Candidate labels", "comma-list", "candidate_labels")
TEXT_WITH_LABELS = InputKind(TEXT.label, TEXT.fields, (_CANDIDATE_LABELS,))
IMAGE_WITH_LABELS = InputKind(IMAGE.label, IMAGE.fields, (_CANDIDATE_LABELS,))
AUDIO = InputKind("Audio", (FormField("Recording", "audio"),))


@dataclass(frozen=True)
class SampleRequest:
    """A request that shows how to call a task, and tests an update. It has JSON `inputs` or a `file` name."""

    inputs: Any = None
    file: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)

    @property
    def curl_arguments(self) -> str:
        """The arguments that make curl send this request."""
        if self.file is None:
            body = {"inputs": self.inputs} | ({"parameters": self.parameters} if self.parameters else {})
            return shlex.join(["-d", json.dumps(body)])
        if self.parameters:
            return shlex.join(["-F", f"file=@{self.file}", "-F", f"parameters={json.dumps(self.parameters)}"])
        return shlex.join(["--data-binary", f"@{self.file}"])


@dataclass(frozen=True)
class Implementation:
    """The classes that perform a task for some checkpoints, each as `module:Class` in `batchyard.tasks`."""

    processor: str
    model: str
    families: tuple[Family, ...] = ()
    """The broad kinds of checkpoint that it serves."""
    model_types: tuple[str, ...] = ()
    """The values of `model_type` in config.json that it serves.

    A model type that is listed anywhere can do only the tasks that list it. Within such a task, it may also
    fall back to an implementation that serves its family, so a library path need not repeat the list.
    """
    embeds: tuple[Literal["text", "image"], ...] = ()
    """The kinds of input that it turns into vectors."""


@dataclass(frozen=True)
class Task:
    """Everything that the rest of Batchyard knows about one built-in task.

    Each task's module assigns one to `TASK`. The catalog reads a generated JSON copy, so every field is
    plain data. A new field needs a default, since the old copy is read while the new one is generated.
    """

    name: str
    """Hugging Face's name for the task, which is also the value of `spec.task`."""
    implementations: tuple[Implementation, ...]
    """The first that serves a checkpoint and has no objection is used, so the fast path comes first."""
    inputs: tuple[InputKind, ...]
    """The kinds of input that it accepts, the most common first."""
    sample: SampleRequest
    architecture: str | None = None
    """A regular expression. A checkpoint that can do this task gets it by default, if its architecture has a
    match."""
    answer: Literal["json", "score", "spans"] = "json"
    """The shape of one input's answer, where a protocol or the console treats it specially.

    `score` is one number that says how well a pair of texts match, so the task can rerank. `spans` is one
    object or a list of them, each with a `score`, and a `start` and an `end` in the input's last text.
    """
    answers_in_list: bool = False
    """Whether a single input's answer is wrapped in a list, because Hugging Face's clients expect that."""
    comparison: Comparison = "json"
    """How a rollout in shadow mode decides whether two revisions gave an input the same answer."""
    other_samples: tuple[SampleRequest, ...] = ()
    """Requests for the checkpoints that `sample` does not fit. A new revision is tried on each in turn."""

    @property
    def embeds(self) -> frozenset[str]:
        """The kinds of input that any of its implementations turns into vectors."""
        return frozenset(kind for each in self.implementations for kind in each.embeds)
