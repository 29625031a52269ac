"""The `batchyard` command. Each role imports its own libraries, and no other's."""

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
ROLES = "One role, as pods run it"
TOOLS = "Tools for a running server"
LOCAL_URL = "http://127.0.0.1:8000"


def _model_names(context: typer.Context) -> list[str]:
    from batchyard.tools import runner

    return runner.model_names(context.params.get("url") or LOCAL_URL, context.params.get("key"))


Url = Annotated[str, typer.Option(envvar="BATCHYARD_URL", help="The server.")]
Key = Annotated[str | None, typer.Option(envvar="BATCHYARD_API_KEY", help="Its API key, if it has any.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
ModelName = Annotated[str, typer.Argument(help="Its name or an alias.", autocompletion=_model_names)]
InputNames = Annotated[
    list[str] | None,
    typer.Argument(help="Texts, JSON, files, folders, JSON Lines files, or - for standard input."),
]
Parameters = Annotated[str, typer.Option(help="A JSON object, for every input.")]
ReadAs = Annotated[
    Literal["bytes", "text", "json", "lines", "jsonl"] | None,
    typer.Option(
        metavar="FORM", help="What files hold, whatever their names: bytes, text, json, lines, jsonl."
    ),
]


@app.command()
def serve(
    models: Annotated[list[str], typer.Argument(help="YAML files, folders of them, or hf://ORG/NAME.")],
    host: Host = None,
    port: Port = None,
    redis_url: Annotated[str | None, typer.Option(help="A Redis to use in place of a private one.")] = None,
    shm_dir: Annotated[
        Path | None, typer.Option(help="Where tensors cross.", show_default="/dev/shm")
    ] = None,
) -> None:
    """Run the whole stack on this machine, and follow changes to the files."""
    from batchyard.local import stack

    stack.serve(models, _begin("serve", host=host, port=port, redis_url=redis_url, shm_dir=shm_dir))


@app.command()
def check(
    file: Annotated[str, typer.Argument(help="A YAML file, a folder of them, or hf://ORG/NAME.")],
    inputs: Annotated[
        list[str],
        typer.Option("--input", "-i", help="One input: JSON, text, or @PATH for a file's bytes. Repeat it."),
    ],
    parameters: Parameters = "{}",
    model: Annotated[str | None, typer.Option(help="Which, if the file declares several.")] = None,
) -> None:
    """Run a model in this one process, where a debugger works, alone and in a batch."""
    from batchyard.tools import check

    sys.excepthook = check.print_author_traceback
    raise typer.Exit(check.run_check(file, model, inputs, parameters, _begin("check")))


@app.command(rich_help_panel=TOOLS)
def status(
    model: Annotated[
        str | None, typer.Argument(help="One model, stage by stage.", autocompletion=_model_names)
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Print the table once, as when piped.")] = False,
    as_json: AsJson = False,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Watch which model is slow, and in which stage."""
    from batchyard.tools import runner, status

    runner.run(url, key, lambda server: status.status(server, model, once=once, as_json=as_json))


@app.command(rich_help_panel=TOOLS)
def predict(
    model: ModelName,
    inputs: InputNames = None,
    parameters: Parameters = "{}",
    read_as: ReadAs = None,
    stream: Annotated[bool, typer.Option("--stream", help="Print each chunk as it comes.")] = False,
    concurrency: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Requests at a time.")] = 32,
    as_json: AsJson = False,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Send inputs to a model, and print its answers in order."""
    from batchyard.tools import predict, runner
    from batchyard.tools.inputs import Inputs

    runner.run(
        url,
        key,
        lambda server: predict.predict(
            server,
            model,
            Inputs(inputs or [], read_as, parameters),
            concurrency,
            stream=stream,
            as_json=as_json,
        ),
    )


@app.command(rich_help_panel=TOOLS)
def bench(
    model: ModelName,
    inputs: InputNames = None,
    parameters: Parameters = "{}",
    read_as: ReadAs = None,
    callers: Annotated[str, typer.Option(help="The numbers of callers to try.")] = "1,4,16,64",
    seconds: Annotated[float, typer.Option(min=0.1, max=3600, help="For each of them.")] = 5,
    wait: Annotated[int, typer.Option(min=1, help="The most seconds for a load and its engine.")] = 300,
    as_json: AsJson = False,
    url: Url = LOCAL_URL,
    key: Key = None,
) -> None:
    """Measure a model on your own inputs, and say what holds it back."""
    from batchyard.tools import bench, runner
    from batchyard.tools.inputs import Inputs

    runner.run(
        url,
        key,
        lambda server: bench.bench(
            server,
            model,
            Inputs(inputs or [], read_as, parameters),
            bench.Plan.read(callers, seconds, wait),
            as_json,
        ),
    )


@app.command(rich_help_panel=ROLES)
def gateway(host: Host = None, port: Port = None) -> None:
    """Take HTTP requests."""
    from batchyard.gateway import program
    from batchyard.system.listening import listen

    settings = _begin("gateway", host=host, port=port)
    program.run(settings, listen(settings.host, settings.port))


@app.command(rich_help_panel=ROLES)
def preprocess() -> None:
    """Turn requests into tensors."""
    _work("preprocess")


@app.command(rich_help_panel=ROLES)
def infer() -> None:
    """Hold the weights, and run batches."""
    from batchyard.infer import program

    program.run(_begin("infer"))


@app.command(rich_help_panel=ROLES)
def postprocess() -> None:
    """Turn tensors into answers."""
    _work("postprocess")


def _work(stage: str) -> None:
    from batchyard.messages import Stage
    from batchyard.workers import program

    program.run(Stage(stage), _begin(stage))


def _begin(role: str, **flags: object) -> "Settings":
    """Reads the settings, with the flags that were given over them, and starts the log."""
    from batchyard.settings import Settings

    settings = Settings.read().model_copy(
        update={name: flag for name, flag in flags.items() if flag is not None}
    )
    if settings.pool:  # for a custom model's libraries, which would count the host's cores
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
