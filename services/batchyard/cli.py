"""The `batchyard` command. Each role imports its own libraries, and no other's."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from batchyard import hardware, lineage, logs
from batchyard.errors import SetupError

if TYPE_CHECKING:
    from batchyard.settings import Settings

app = typer.Typer(
    help="Batched model serving on Kubernetes or a laptop.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Host = Annotated[str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")]
Port = Annotated[
    int | None, typer.Option(min=1, max=65535, help="The port to listen on.", show_default="8000")
]
ROLES = "One role, as pods run it"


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
    from batchyard.local import supervisor

    supervisor.serve(models, _begin("serve", host=host, port=port, redis_url=redis_url, shm_dir=shm_dir))


@app.command()
def check(
    file: Annotated[str, typer.Argument(help="A YAML file, a folder of them, or hf://ORG/NAME.")],
    inputs: Annotated[
        list[str],
        typer.Option("--input", "-i", help="One input: JSON, text, or @PATH for a file's bytes. Repeat it."),
    ],
    parameters: Annotated[str, typer.Option(help="A JSON object, for every input.")] = "{}",
    model: Annotated[str | None, typer.Option(help="Which, if the file declares several.")] = None,
) -> None:
    """Run a model in this one process, where a debugger works, alone and in a batch."""
    from batchyard import rehearsal

    sys.excepthook = rehearsal.print_from_the_author_on
    raise typer.Exit(rehearsal.check(file, model, inputs, parameters, _begin("check")))


@app.command(rich_help_panel=ROLES)
def gateway(host: Host = None, port: Port = None) -> None:
    """Take HTTP requests."""
    from batchyard.gateway import program
    from batchyard.listening import listen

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
    logs.configure(f"{settings.pool}-{role}" if settings.pool else role, settings.log_level)
    return settings


def main() -> None:
    lineage.heed_sigterm()
    try:
        app(prog_name="batchyard")
    except SetupError as error:
        sys.exit(f"batchyard: {error}")
