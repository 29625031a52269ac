"""Implements `batchyard check --reference`, which compares a built-in model with its library."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

from batchyard.engines import libraries
from batchyard.errors import BatchyardError, SetupError, describe
from batchyard.resources.specs import ModelSpec
from batchyard.settings import Settings
from batchyard.tasks.base.model import BuiltinModel
from batchyard.tasks.loading import FetchedRevision
from batchyard.tools.check_inputs import CheckInputs
from batchyard.tools.in_process import InProcessPipeline, Query, prepare_model
from batchyard.tools.inputs import read_parameters
from batchyard.tools.reference.agreement import TOLERANCES, Agreement
from batchyard.tools.reference.base import NotComparable, Reference, ReferenceSource
from batchyard.tools.reference.catalog import REFERENCES, load_reference
from batchyard.tools.reference.comparison import LibraryAnswer, ask_library, compare_with_library
from batchyard.tools.reference.finetunes import whole_checkpoint

EQUAL, DIFFERENT, NOT_COMPARED = 0, 1, 2
"""The exit codes. An error in Batchyard counts as a difference."""

_WITHOUT_REFERENCE = "Leave out --reference, and give inputs, to compare its answers alone and in a batch"


def run_reference_check(
    target: str,
    name: str | None,
    inputs: Sequence[str],
    parameters: str,
    settings: Settings,
    columns: Sequence[str] = (),
) -> int:
    """Compare a model with its library, on the inputs or else on samples, and return the exit code."""
    arguments, given = CheckInputs(inputs, columns), read_parameters(parameters)
    plan, planned = prepare_model(target, name, settings)
    try:
        if planned.spec.custom:
            raise NotComparable(f"it is a custom model, which has no reference library. {_WITHOUT_REFERENCE}")
        with closing(InProcessPipeline(planned, plan.files.__getitem__, settings)) as pipeline:
            values = arguments.values_for(pipeline, planned.spec)
            return _check(pipeline, planned.spec, values, dict(planned.spec.parameters) | given)
    except NotComparable as error:
        print(f"batchyard: {planned.name} cannot be compared: {error}", file=sys.stderr)
        return NOT_COMPARED
    except SetupError:
        raise
    except BatchyardError as error:
        print(f"batchyard: loading the model: {describe(error)}", file=sys.stderr)
        return DIFFERENT


def _check(
    pipeline: InProcessPipeline, spec: ModelSpec, values: Sequence[object], parameters: Mapping[str, Any]
) -> int:
    task, model = pipeline.fetched.task, pipeline.model
    if not (task and task.name in REFERENCES and isinstance(model, BuiltinModel)):
        raise NotComparable(
            f"it is a model file, which the library of its own format already runs. {_WITHOUT_REFERENCE}"
        )
    print(f"task       {task.name}")
    print(f"path       {_describe_path(model.engine, task.reason)}")
    if base := pipeline.fetched.revision.base:
        print(f"base       {base}, {'shared' if pipeline.fetched.member else 'not shared'}")
    reference = _load(task.name, pipeline.fetched, spec)
    print(f"reference  {reference.name}, in float32", flush=True)
    queries = [Query(value) for value in values] or reference.samples()
    answers = ask_library(
        reference, [Query(each.inputs, {**each.parameters, **parameters}) for each in queries]
    )
    noun, engine = "input" if values else "sample", model.engine
    precision = _precision(spec.precision, engine, model.context.device)
    codes = [_compare(pipeline, engine, precision, answers, noun)]
    if model.optimizing:
        print("\nWaiting for the faster engine, which a server would switch to.", flush=True)
    while model.optimizing:
        time.sleep(0.2)
    if model.engine != engine or spec.engine == "compile":
        codes.append(_compare(pipeline, model.engine, precision, answers, noun))
    if DIFFERENT in codes:
        print("\nThe answers differ from the library's.")
        return DIFFERENT
    missed = sum(bool(each.error) for each in answers)
    # A sample may well not suit a model, but every input that the user chose must be compared.
    if missed == len(answers) or (missed and values):
        raise NotComparable(f"the library has no answer to {missed} of {len(answers)} {noun}s")
    print("\nThe answers equal the library's, alone and in a batch.")
    return EQUAL


def _load(task: str, fetched: FetchedRevision, spec: ModelSpec) -> Reference:
    with libraries.using_transformers():
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            with whole_checkpoint(fetched) as path:
                return load_reference(task, ReferenceSource(path, spec.trust_remote_code, spec.prompts))
        except NotComparable:
            raise
        except Exception as error:
            raise NotComparable(f"the reference library cannot load it: {describe(error)}") from None


def _compare(
    pipeline: InProcessPipeline, engine: str, precision: str, answers: Sequence[LibraryAnswer], noun: str
) -> int:
    """Print a line for each query, on the engine that the model has now."""
    tolerance = TOLERANCES[precision]
    print(
        f"\nOn {engine} in {precision}, a cosine must be at least {tolerance.cosine},"
        f" and a score within {tolerance.score}:"
    )
    findings = compare_with_library(pipeline, [each for each in answers if not each.error], tolerance)
    remaining = iter(findings)
    for number, answer in enumerate(answers, 1):
        if answer.error:
            verdict = f"not compared: {answer.error}"
        elif (finding := next(remaining)).refusal:
            verdict = f"REFUSED: {finding.refusal}"
        else:
            verdict = _describe_agreement(finding.agreement)
        print(f"{noun} {number}: {verdict}", flush=True)
    return DIFFERENT if any(each.refusal or each.agreement.difference for each in findings) else EQUAL


def _precision(requested: str, engine: str, device: str) -> str:
    """Return the narrowest precision that a model may be running in."""
    if engine == "library":
        return requested if requested in ("float16", "bfloat16") else "float32"
    if requested == "auto":
        return "float16" if device == "cuda" else "float32"
    return requested


def _describe_path(engine: str, reason: str | None) -> str:
    if engine == "library":
        return f"library: {reason or 'this task has no fast path'}"
    return f"fast, although {reason}" if reason else "fast: it understands all of the checkpoint's settings"


def _describe_agreement(agreement: Agreement) -> str:
    if agreement.difference:
        return f"DIFFERENT: {agreement.difference}"
    parts = ["equal"]
    if agreement.cosine is not None:
        parts.append(f"cosine {agreement.cosine:.6f}")
    if agreement.score_error is not None:
        parts.append(f"scores within {agreement.score_error:.1e}")
    return ", ".join(parts)
