"""Reads the `--input` options of `batchyard check`, which are values, files or tables."""

import itertools
import sys
from collections.abc import Sequence

from batchyard.errors import SetupError
from batchyard.resources.models import ModelSpec
from batchyard.tools.columns import ModelInputs
from batchyard.tools.in_process import InProcessPipeline
from batchyard.tools.inputs import InputReader, TableOptions, is_table_file, read_argument
from batchyard.tools.rows import EMPTY, is_whole_body
from batchyard.tools.terminal import print_notice

MAX_ROWS = 32
"""How many of a table's rows are run. All of them are run once alone, and once more in one batch."""


class CheckInputs:
    """The inputs of one check. Mistakes are found at once, but a table is read once the model loads."""

    def __init__(self, arguments: Sequence[str], columns: Sequence[str]) -> None:
        if columns and not any(map(is_table_file, arguments)):
            raise SetupError("--column needs an --input that names a .csv, .tsv or .jsonl file")
        self._values = [
            InputReader([each], table=TableOptions(columns)) if is_table_file(each) else read_argument(each)
            for each in arguments
        ]

    def values_for(self, pipeline: InProcessPipeline, spec: ModelSpec) -> list[object]:
        declared = () if spec.custom and spec.custom.processor else pipeline.signature.inputs
        model = ModelInputs(pipeline.task, declared, is_custom=bool(spec.custom))
        values = []
        for each in self._values:
            values += _first_rows(each, model) if isinstance(each, InputReader) else [each]
        if any(map(is_whole_body, values)):
            print('warning: --input is one input, with no {"inputs": …} around it', file=sys.stderr)
        return values


def _first_rows(table: InputReader, model: ModelInputs) -> list[object]:
    table.model = model
    values = (value for each in table.read(print_notice) if (value := each.read()) is not EMPTY)
    if not (first := list(itertools.islice(values, MAX_ROWS + 1))):
        raise SetupError("the table has no row with an input")
    if len(first) > MAX_ROWS:
        print_notice(f"only the table's first {MAX_ROWS} rows are run")
    return first[:MAX_ROWS]
