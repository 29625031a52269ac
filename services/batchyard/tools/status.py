"""`batchyard status`: asks for the overview, once or every second."""

import asyncio
import time
from dataclasses import replace

from rich.console import Group
from rich.live import Live
from rich.text import Text

from batchyard.errors import BatchyardError
from batchyard.telemetry.overview import WINDOW_SECONDS, Overview
from batchyard.tools import status_table
from batchyard.tools.client import Server
from batchyard.tools.terminal import console, inert, json_line

REFRESH_SECONDS = 1


async def status(server: Server, model: str | None, *, once: bool, as_json: bool) -> int:
    name = None if model is None else (await server.model(model)).name
    overview, screen = only(await server.overview(), name), console()
    if as_json:
        print(json_line(overview))
        return 0
    if once or not screen.is_interactive:
        screen.print(status_table.draw(overview, screen))
        return 0
    seen, fault = time.strftime("%X"), None
    with Live(console=screen, screen=True, auto_refresh=False) as live:
        while True:
            head = Text(f"{server.url} at {seen}, over {WINDOW_SECONDS} s. Ctrl-C quits", "dim")
            if fault:
                head = Text(f"No news since {seen}: {inert(str(fault))}", "bold red")
            height = screen.height - len(head.wrap(screen, screen.width)) - 1
            live.update(Group(head, "", status_table.draw(overview, screen, height)), refresh=True)
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                overview, seen, fault = only(await server.overview(), name), time.strftime("%X"), None
            except BatchyardError as error:  # whoever watches a restart wants to see its end
                fault = error


def only(overview: Overview, name: str | None) -> Overview:
    """One model, in its pool."""
    if name is None:
        return overview
    pools = (
        replace(pool, models=[each for each in pool.models if each.name == name]) for pool in overview.pools
    )
    return Overview([pool for pool in pools if pool.models])
