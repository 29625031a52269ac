"""Runs the test that comes before a cutover in this process, for `batchyard check`."""

import sys
from typing import Any

from msgspec import UNSET

from batchyard.errors import BatchyardError
from batchyard.messages import Failure
from batchyard.registry.candidates import UpdateRules
from batchyard.resources.specs import ModelSpec
from batchyard.tasks import catalog
from batchyard.tasks.examples import ExampleCall, ExampleSteps, run_examples, run_sample
from batchyard.tools.in_process import InProcessPipeline, Query


class ExampleChecker:
    """Answers the requests of `tasks.examples` from a pipeline, and reports on standard error."""

    def __init__(self, pipeline: InProcessPipeline, spec: ModelSpec) -> None:
        self._pipeline, self._spec, self._task = pipeline, spec, catalog.find(pipeline.task)

    def check_sample(self) -> bool:
        """Return whether a built-in task's sample would let an update through. A custom model has none."""
        if self._spec.custom or not self._task:
            return True
        steps = run_sample(self._task, self._pipeline.signature, self._spec.parameters, {})
        failure, outcomes = self._drive(steps)
        if failure:
            _report(f"batchyard: {failure}")
        elif all(outcome is UNSET or isinstance(outcome, Failure) for outcome in outcomes):
            _report(f"warning: the task's sample does not fit this model ({outcomes[0].message})")
        else:
            _report("The task's sample is answered.")
        return not failure

    def check_examples(self) -> bool:
        """Return whether all the declared examples pass."""
        examples = UpdateRules(self._spec, None).examples
        failure, _ = self._drive(run_examples(examples, self._spec.parameters))
        if failure:
            _report(f"batchyard: {failure}")
        elif examples:
            _report(f"All {len(examples)} examples pass." if examples[1:] else "The example passes.")
        return not failure

    def _drive(self, steps: ExampleSteps) -> tuple[str | None, list[Any]]:
        """Return the test's verdict, and the outcome of each request that it made."""
        outcomes: list[Any] = []
        while True:
            try:
                call = steps.send(outcomes[-1] if outcomes else None)
            except StopIteration as end:
                return end.value, outcomes
            outcomes.append(UNSET if call.is_for_serving else self._outcome(call))

    def _outcome(self, call: ExampleCall) -> Any:
        answers = []
        for position, each in enumerate(call.each_input):
            try:
                answers += self._pipeline.run([Query(each, call.parameters)])
            except (Exception, SystemExit) as error:
                if not isinstance(error, BatchyardError):
                    sys.excepthook(type(error), error, error.__traceback__)
                return Failure.of(Failure.of(error).as_error(f"inputs[{position}]: " if call.is_list else ""))
        return call.body(answers, self._task)


def _report(text: str) -> None:
    print(text, file=sys.stderr)
