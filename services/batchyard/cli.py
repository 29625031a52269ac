"""Defines the `batchyard` command.

Each subcommand imports what it needs when it runs, so that no role loads the libraries of another.
"""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from batchyard.errors import SetupError
from batchyard.system import hardware, process_tree
from batchyard.telemetry import logs

if TYPE_CHECKING:
    from batchyard.settings import Settings

app = typer.Typer(
    help="Batched model serving on Kubernetes or a laptop.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Host = Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")]
Port = Annotated[
    int | None, typer.Option(min=1, max=65535, help="The port to listen on.", show_default="8000")
]
GrpcPort = Annotated[
    int | None,
    typer.Option(min=1, max=65535, help="Also serve the Open Inference Protocol over gRPC, on this port."),
]
ROLES = "One role, as pods run it"
TOOLS = "Tools for a running server"
LOCAL_URL = "http://127.0.0.1:8000"


def _model_names(context: typer.Context) -> list[str]:
    from batchyard.tools import runner

    return runner.model_names(context.params.get("url") or LOCAL_URL, context.params.get("key"))


Url = Annotated[str, typer.Option(envvar="BATCHYARD_URL", help="The server's URL.")]
Key = Annotated[
    str | None, typer.Option(envvar="BATCHYARD_API_KEY", help="The server's API key, if it needs one.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
ModelName = Annotated[str, typer.Argument(help="The model's name, or an alias.", autocompletion=_model_names)]
InputNames = Annotated[
    list[str] | None,
    typer.Argument(
        help="Texts, JSON, files, folders, tables (CSV, TSV, JSON Lines), or - for standard input."
    ),
]
Parameters = Annotated[str, typer.Option(help="A JSON object of parameters for every input.")]
ReadAs = Annotated[
    Literal["bytes", "text", "json", "lines", "jsonl", "csv", "tsv"] | None,
    typer.Option(
        metavar="FORM",
        help="What files hold, whatever their names: bytes, text, json, lines, jsonl, csv, tsv.",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="NAME", help="The column of a table that the model gets. Repeat it."),
]
NoHeader = Annotated[
    bool, typer.Option("--no-header", help="The table has no header: its columns are named 1, 2 and so on.")
]


@app.command()
def serve(
    models: Annotated[
        list[str], typer.Argument(help="YAML files, folders of them, model files, or hf://ORG/NAME.")
    ],
    host: Host = None,
    port: Port = None,
    grpc_port: GrpcPort = None,
    redis_url: Annotated[str | None, typer.Option(help="A Redis to use in place of a private one.")] = None,
    shm_dir: Annotated[
        Path | None, typer.Option(help="The folder in which stages pass tensors.", show_default="/dev/shm")
    ] = None,
) -> None:
    """Run the whole stack on this machine, and follow changes to the files."""
    from batchyard.local import stack

    flags = {"host": host, "port": port, "grpc_port": grpc_port, "redis_url": redis_url, "shm_dir": shm_dir}
    stack.serve(models, _configure("serve", **flags))


@app.command()
def check(
    file: Annotated[
        str, typer.Argument(help="A YAML file, a folder of them, a model file, or hf://ORG/NAME.")
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", help="One input: JSON, text, @PATH for a file's bytes, or a table. Repeat it."
        ),
    ] = None,
    parameters: Parameters = "{}",
    columns: Columns = None,
    model: Annotated[
        str | None, typer.Option(help="The model to check, of several. Without --input, all by default.")
    ] = None,
    reference: Annotated[
        bool,
        typer.Option("--reference", help="Compare a built-in model with its library, on inputs or samples."),
    ] = False,
) -> None:
    """Run a model on inputs and on its examples in this one process, where a debugger works."""
    arguments = (file, model, inputs or [], parameters, _configure("check"), columns or [])
    if reference:
        from batchyard.tools.reference.command import run_reference_check

        raise typer.Exit(run_reference_check(*arguments))
    from batchyard.tools import check

    sys.excepthook = check.print_author_traceback
    raise typer.Exit(check.run_check(*arguments))


@app.command(rich_help_panel=TOOLS)
def status(
    model: Annotated[
        str | None, typer.Argument(help="Show only this model, stage by stage.", autocompletion=_model_names)
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Print the table once, as when piped.")] = False,
    as_json: AsJson = False,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Watch which model is slow, and in which stage."""
    from batchyard.tools import runner, status

    runner.run(url, key, lambda client: status.status(client, model, once=once, as_json=as_json))


@app.command(rich_help_panel=TOOLS)
def predict(
    model: ModelName,
    inputs: InputNames = None,
    parameters: Parameters = "{}",
    read_as: ReadAs = None,
    columns: Columns = None,
    no_header: NoHeader = False,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the results to a .jsonl, .csv or .tsv file.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last row of --output.")] = False,
    priority: Annotated[
        Literal["low", "normal", "high"] | None, typer.Option(help="With low, other callers go first.")
    ] = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print each chunk as it comes.")] = False,
    concurrency: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Requests at a time.")] = 32,
    as_json: AsJson = False,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Send inputs to a model, and print its answers in order."""
    from batchyard.tools import predict, runner
    from batchyard.tools.inputs import InputReader, TableOptions

    runner.run(
        url,
        key,
        lambda client: predict.predict(
            client,
            model,
            InputReader(
                inputs or [], read_as, parameters, TableOptions(tuple(columns or ()), not no_header), output
            ),
            predict.PredictOptions(concurrency, stream, as_json, output, resume),
        ),
        priority,
    )


@app.command(rich_help_panel=TOOLS)
def bench(
    model: ModelName,
    inputs: InputNames = None,
    parameters: Parameters = "{}",
    read_as: ReadAs = None,
    columns: Columns = None,
    no_header: NoHeader = False,
    callers: Annotated[str, typer.Option(help="The numbers of callers to try.")] = "1,4,16,64",
    seconds: Annotated[
        float, typer.Option(min=0.1, max=3600, help="How long to measure each number of callers.")
    ] = 5,
    wait: Annotated[
        int, typer.Option(min=1, help="Seconds to wait for the model and its engine to load.")
    ] = 300,
    as_json: AsJson = False,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Measure a model on your own inputs, and say what holds it back."""
    from batchyard.tools import bench, runner
    from batchyard.tools.inputs import InputReader, TableOptions

    runner.run(
        url,
        key,
        lambda client: bench.bench(
            client,
            model,
            InputReader(inputs or [], read_as, parameters, TableOptions(tuple(columns or ()), not no_header)),
            bench.BenchOptions.read(callers, seconds, wait),
            as_json,
        ),
    )


@app.command(rich_help_panel=ROLES)
def gateway(host: Host = None, port: Port = None, grpc_port: GrpcPort = None) -> None:
    """Take requests over HTTP, and over gRPC if it is given a port."""
    from batchyard.gateway import program
    from batchyard.system.listening import listen

    settings = _configure("gateway", host=host, port=port, grpc_port=grpc_port)
    program.run(settings, listen(settings.host, settings.port))


@app.command(rich_help_panel=ROLES)
def preprocess() -> None:
    """Turn requests into tensors."""
    _run_worker("preprocess")


@app.command(rich_help_panel=ROLES)
def infer() -> None:
    """Hold the weights, and run batches."""
    from batchyard.infer import program

    program.run(_configure("infer"))


@app.command(rich_help_panel=ROLES)
def postprocess() -> None:
    """Turn tensors into answers."""
    _run_worker("postprocess")


def _run_worker(stage: str) -> None:
    from batchyard.messages import Stage
    from batchyard.workers import program

    program.run(Stage(stage), _configure(stage))


def _configure(role: str, **flags: object) -> "Settings":
    """Read the settings, override them with the flags that were given, and set up logging."""
    from batchyard.settings import Settings

    settings = Settings.read().model_copy(
        update={name: flag for name, flag in flags.items() if flag is not None}
    )
    if settings.pool:  # Otherwise a custom model's libraries would count all the host's cores.
        os.environ.setdefault("OMP_NUM_THREADS", str(settings.threads or hardware.usable_cpus()))
    logs.configure(
        f"{settings.pool}-{role}" if settings.pool else role, settings.log_level, settings.log_format
    )
    return settings


def main() -> None:
    process_tree.exit_on_sigterm()
    try:
        app(prog_name="batchyard")
    except SetupError as error:
        sys.exit(f"batchyard: {error}")
