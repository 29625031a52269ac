"""Decides whether a new revision passes the test before its cutover. It does no I/O.

The test is a generator, which yields each request that it needs and is sent the outcome. The gateway runs
those requests through the three stages, and `batchyard check` runs them in its own process, so both come to
the same verdict in the same words.
"""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import UNSET

from batchyard.errors import InvalidInput
from batchyard.messages import FILE_TASKS, Example, Failure, Signature
from batchyard.policy.poison import is_poison
from batchyard.tasks.descriptor import SampleRequest, Task
from batchyard.tasks.json_difference import find_difference, short_json, shorten
from batchyard.tasks.samples import inputs_of, samples_for

TOLERANCE = 0.01
"""How far a number may be from the one that an example expects."""


class ExampleCall(NamedTuple):
    """A request to /models/NAME that the test needs. Its outcome is the decoded body, or a `Failure`."""

    inputs: Any
    """The request's `inputs`, or the bytes of a media file."""
    parameters: Mapping[str, Any]
    """All the parameters. The model's defaults are among them already, and must not be added."""
    is_for_serving: bool = False
    """Whether it goes to the serving revision. Without one that can be loaded, the outcome is `UNSET`."""

    @property
    def is_list(self) -> bool:
        return isinstance(self.inputs, list)

    @property
    def each_input(self) -> list[Any]:
        return list(self.inputs) if self.is_list else [self.inputs]

    def body(self, answers: list[Any], task: Task | None) -> Any:
        """Return the body in which /models/NAME gives these answers."""
        return answers if self.is_list or (task and task.answers_in_list) else answers[0]


ExampleSteps = Generator[ExampleCall, Any, str | None]
"""Yields requests, is sent their outcomes, and returns the reason to reject the revision, if there is one."""


def run_examples(examples: Sequence[Example], defaults: Mapping[str, Any]) -> ExampleSteps:
    """Run the declared examples in order, until one fails."""
    for number, example in enumerate(examples):
        outcome = yield ExampleCall(example.inputs, {**defaults, **example.parameters})
        if fault := _fault(example.expect, outcome):
            return f"examples[{number}], with the inputs {short_json(example.inputs, 60)}, {fault}"
    return None


def run_sample(
    task: Task, signature: Signature | None, defaults: Mapping[str, Any], serving_defaults: Mapping[str, Any]
) -> ExampleSteps:
    """Try a built-in task's samples with the model's default parameters, until one is answered.

    No sample fits every good model, so a failure alone proves nothing. A refusal counts only if the default
    parameters cause it. An error of the model counts unless the serving revision has one too.
    """
    failed: list[tuple[SampleRequest, Failure]] = []
    for sample in samples_for(task, signature):
        outcome = yield _sample_call(sample, defaults)
        if not isinstance(outcome, Failure):
            return None
        failed.append((sample, outcome))
        if is_poison(outcome):  # Another sample would cost the pool more restarts.
            break
    for sample, failure in failed:
        if failure.code != InvalidInput.code:
            serving = yield _sample_call(sample, serving_defaults)._replace(is_for_serving=True)
            return _sample_rejection(sample, defaults, failure) if _is_new(task, failure, serving) else None
    for sample, failure in failed if defaults else ():
        if (yield _sample_call(sample, {})) != failure:
            return _sample_rejection(sample, defaults, failure)
    return None


def _sample_call(sample: SampleRequest, defaults: Mapping[str, Any]) -> ExampleCall:
    """A default that is null leaves its parameter to the caller, so the sample's own value fills it in."""
    own = {name: value for name, value in sample.parameters.items() if defaults.get(name) is None}
    return ExampleCall(inputs_of(sample), {**defaults, **own})


def _is_new(task: Task, failure: Failure, serving: Any) -> bool:
    """Return whether the serving revision's outcome shows that the sample is not to blame for an error."""
    if task.name in FILE_TASKS:  # Made-up values may be outside of what such a model is defined for.
        return serving is not UNSET and not isinstance(serving, Failure)
    return not (isinstance(serving, Failure) and serving.code == failure.code)


def _sample_rejection(sample: SampleRequest, defaults: Mapping[str, Any], failure: Failure) -> str:
    what = "recording" if sample.file and sample.file.endswith(".wav") else "picture"
    shown = what if sample.file else f"input {short_json(sample.inputs, 60)}"
    given = f", with the default parameters {short_json(defaults, 60)}," if defaults else ""
    return f"the task's sample {shown}{given} {_fault(None, failure)}"


def _fault(expected: Any, outcome: Any) -> str | None:
    if isinstance(outcome, Failure):
        wanted = "" if expected is None else f"should give {short_json(expected, 60)}, but "
        return f"{wanted}failed with {outcome.status} {outcome.code}: {shorten(outcome.message, 200)}"
    if expected is None:
        return None
    difference = find_difference(expected, outcome, _is_near, allows_more=True)
    if difference is None:
        return None
    came = "nothing" if difference.found is UNSET else short_json(difference.found, 60)
    where = f" at {shorten(difference.where, 60)}" if difference.path else ""
    whole = f", in the answer {short_json(outcome, 100)}" if difference.path else ""
    return f"should give {short_json(difference.expected, 60)}{where}, but gave {came}{whole}"


def _is_near(expected: float, found: float) -> bool:
    try:
        return abs(expected - found) <= TOLERANCE + 1e-12  # In floats, 0.51 - 0.5 is a little over 0.01.
    except OverflowError:  # JSON may hold an integer that no float can.
        return False
