"""Implements `batchyard check`, which runs a model's three steps in this process, on one thread.

Each input is run alone, and then all are run in one batch. A difference between the two answers usually means
that the model's padding is wrong. Then the model's examples are run, as they would be before a cutover.
"""

import subprocess
import sys
import traceback
from collections.abc import Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any

import msgspec

from batchyard.errors import BatchyardError, SetupError, describe
from batchyard.local.planner import LocalModelPlan
from batchyard.settings import Settings
from batchyard.tasks.json_difference import find_difference, short_json, within
from batchyard.tools.check_examples import ExampleChecker
from batchyard.tools.check_inputs import CheckInputs
from batchyard.tools.in_process import InProcessPipeline, Query, prepare_model, read_plan
from batchyard.tools.inputs import read_parameters

TOLERANCE = 1e-3
"""How much a number may differ in a batch. The tolerance is relative, or absolute for numbers below 1."""

_NOTHING_TO_RUN = "a custom model has no sample: give at least one input with --input, or declare examples"


def run_check(
    target: str,
    name: str | None,
    inputs: Sequence[str],
    parameters: str,
    settings: Settings,
    columns: Sequence[str] = (),
) -> int:
    """Check a model on the inputs, or else on its task's sample, and on its examples. Return the exit code.

    An exception that an input causes in the author's own code is not caught, so that a debugger can stop at
    it. That of an example is printed, and is the example's failure.
    """
    arguments, given = CheckInputs(inputs, columns), read_parameters(parameters)
    if given and not inputs:
        return _usage_error("--parameters applies to --input. An example has its own parameters")
    if not (inputs or name) and len(models := read_plan(target, settings).models) > 1:
        return _check_each(target, models)
    plan, planned = prepare_model(target, name, settings)
    spec, doing = planned.spec, "loading the model"
    if not (inputs or _has_test(planned)):
        return _usage_error(_NOTHING_TO_RUN)
    # With `auto`, an ONNX export would start in the background.
    if spec.engine == "auto" and not spec.custom:
        planned = replace(planned, spec=spec.model_copy(update={"engine": "torch"}))
    try:
        pipeline = InProcessPipeline(planned, plan.files.__getitem__, settings)
        values, alone = arguments.values_for(pipeline, spec), []
        queries = [Query(value, dict(spec.parameters) | given) for value in values]
        for number, query in enumerate(queries, 1):
            doing = f"input {number}"
            alone += pipeline.run([query])
            print(msgspec.json.encode(alone[-1]).decode(), flush=True)
            if alone[-1] is None:
                _warn(f"input {number}: the answer is null: does postprocess return it?")
        if queries:
            doing, copies = "the batch, though each input worked alone", 1 if values[1:] else 2
            _report_differences(alone * copies, pipeline.run(queries * copies), copies)
        checker = ExampleChecker(pipeline, spec)
        has_passed = (bool(queries) or checker.check_sample()) and checker.check_examples()
        doing = "closing the model"
        pipeline.close()
    except SetupError:
        raise
    except BatchyardError as error:
        print(f"batchyard: {doing}: {describe(error)}", file=sys.stderr)
        return 1
    return 0 if has_passed else 1


def _has_test(planned: LocalModelPlan) -> bool:
    return bool(planned.spec.examples or not planned.spec.custom)


def _check_each(target: str, models: Sequence[LocalModelPlan]) -> int:
    """Check each model in a process of its own, since their pools may install different packages."""
    if not any(map(_has_test, models)):
        return _usage_error(_NOTHING_TO_RUN)
    failed = []
    for each in models:
        if not _has_test(each):
            _warn(f"{each.name} is not checked: it is a custom model with no examples")
            continue
        print(f"{each.name}:", file=sys.stderr, flush=True)
        if subprocess.call([sys.executable, "-m", "batchyard", "check", "--model", each.name, "--", target]):
            failed.append(each.name)
    if failed:
        print(f"batchyard: the check failed for {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


def _usage_error(text: str) -> int:
    print(f"batchyard: {text}", file=sys.stderr)
    return 2


def print_author_traceback(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """Print a traceback without Batchyard's frames above the author's code. This is a `sys.excepthook`."""
    our_modules = ("batchyard.", "typer", "click", "__main__")
    while trace and trace.tb_next and trace.tb_frame.f_globals.get("__name__", "").startswith(our_modules):
        trace = trace.tb_next
    traceback.print_exception(kind, error, trace)


def first_difference(alone: Any, batched: Any) -> str | None:
    """Describe the first difference between two answers, or return None if they agree."""
    if found := find_difference(alone, batched, within(TOLERANCE)):
        ours, theirs = short_json(found.expected), short_json(found.found)
        return f"answer{found.where} is {ours} alone, and {theirs} in the batch"
    return None


def _report_differences(alone: Sequence[Any], together: Sequence[Any], copies: int) -> None:
    found = {
        at // copies + 1: text
        for at, pair in enumerate(zip(alone, together, strict=True))
        if (text := first_difference(*pair))
    }
    for number, text in found.items():
        _warn(f"input {number}: {text}")
    if found:
        conclusion = (
            "Unless the model is meant to be random, callers' inputs affect each other: look at its padding."
        )
    elif copies > 1:
        conclusion = (
            "It gives the same in a batch with its own copy. Add an input of another size to test padding."
        )
    else:
        conclusion = f"A batch of {len(together)} gives the same answers."
    print(conclusion, file=sys.stderr)


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
