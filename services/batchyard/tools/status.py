"""Implements `batchyard status`, which fetches the server's overview once or every second."""

import asyncio
import time
from dataclasses import replace

from rich.console import Group
from rich.live import Live
from rich.text import Text

from batchyard.errors import BatchyardError
from batchyard.telemetry.overview import WINDOW_SECONDS, Overview
from batchyard.tools import status_table
from batchyard.tools.client import ApiClient
from batchyard.tools.terminal import escape_controls, json_line, make_console

REFRESH_SECONDS = 1


async def status(client: ApiClient, model: str | None, *, once: bool, as_json: bool) -> int:
    """Print the overview, or on a terminal keep it up to date until Ctrl-C. Returns the exit code."""
    name = None if model is None else (await client.model(model)).name
    overview, screen = only_model(await client.overview(), name), make_console()
    if as_json:
        print(json_line(overview))
        return 0
    if once or not screen.is_interactive:
        screen.print(status_table.draw(overview, screen))
        return 0
    updated_at, last_error = time.strftime("%X"), None
    with Live(console=screen, screen=True, auto_refresh=False) as live:
        while True:
            header = Text(f"{client.url} at {updated_at}, over {WINDOW_SECONDS} s. Ctrl-C quits", "dim")
            if last_error:
                header = Text(f"No news since {updated_at}: {escape_controls(str(last_error))}", "bold red")
            height = screen.height - len(header.wrap(screen, screen.width)) - 1
            live.update(Group(header, "", status_table.draw(overview, screen, height)), refresh=True)
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                overview = only_model(await client.overview(), name)
                updated_at = time.strftime("%X")
                last_error = None
            except BatchyardError as error:  # Keep polling, because the server may only be restarting.
                last_error = error


def only_model(overview: Overview, name: str | None) -> Overview:
    """Narrow the overview to one model, its base and its pool, if one is named. The summary stays whole."""
    if name is None:
        return overview
    pools = [
        replace(pool, models=[model], bases=[base for base in pool.bases if base.source == model.base])
        for pool in overview.pools
        for model in pool.models
        if model.name == name
    ]
    return replace(overview, pools=pools)
