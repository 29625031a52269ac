"""The list of built-in tasks. To add a task, write its module and name it in `MODULES`.

The gateway, the operator and the command line all read the tasks' descriptors, and none of them may import
NumPy or torch, as a task's module does. So the catalog never imports those modules. It reads each one's
source, and evaluates only the statement `TASK = Task(...)`.
"""

import ast
from pathlib import Path

from batchyard.tasks import descriptor
from batchyard.tasks.descriptor import Task

MODULES = (
    "text.embedding",
    "text.similarity",
    "text.classification",
    "text.token_classification",
    "text.ranking",
    "vision.classification",
    "vision.embedding",
    "vision.zero_shot",
    "vision.object_detection",
    "audio.speech_recognition",
    "text.question_answering",
)


def read_descriptor(file: Path) -> Task:
    """Return the `TASK` of a task's module, without running the rest of the module."""
    for statement in ast.parse(file.read_bytes(), file).body:
        match statement:
            case ast.Assign(targets=[ast.Name("TASK")], value=value):
                task: Task = eval(compile(ast.Expression(value), file, "eval"), dict(vars(descriptor)))
                return task
    raise LookupError(f"{file} is in the catalog, so it must have a statement `TASK = Task(...)`")


_FILES = [Path(__file__).parent.joinpath(*module.split(".")).with_suffix(".py") for module in MODULES]

TASKS = {task.name: task for task in map(read_descriptor, _FILES)}
"""Every built-in task by its name."""

CUSTOM_INPUTS = (descriptor.TEXT, descriptor.IMAGE_WITH_LABELS, descriptor.AUDIO)
"""The kinds of input that the console offers for a model whose task is not known."""


def find(name: str | None) -> Task | None:
    """Return the task of that name. A custom model may have none, and a newer pod may report a new one."""
    return TASKS.get(name) if name else None
