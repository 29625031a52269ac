"""Runs in a client's own environment, and calls the functions of one file for `tests/clients/external.py`.

Each line of the standard input is a call, and each line of the standard output is its result or its error.
"""

import asyncio
import inspect
import json
import os
import runpy
import sys


def refuse_other_hosts(event, arguments):
    """Fail any look-up or connection that is not for loopback, such as a client's telemetry."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if os.fsdecode(host or "localhost") not in ("localhost", "127.0.0.1", "::1"):
        raise OSError(f"a test's client may reach only loopback, and not {host!r}")


def main():
    sys.addaudithook(refuse_other_hosts)
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Some clients print.
    functions = runpy.run_path(sys.argv[1])
    for line in sys.stdin:
        name, arguments, keywords = json.loads(line)
        try:
            value = functions[name](*arguments, **keywords)
            outcome = {"value": asyncio.run(value) if inspect.iscoroutine(value) else value}
        except Exception as error:
            outcome = {"kind": type(error).__name__, "message": str(error)}
        print(json.dumps(outcome), file=results, flush=True)


if __name__ == "__main__":
    main()
