"""The gateway takes requests, sends their inputs to the stages through Redis, and returns the answers.

It never decodes media, and never imports a model's code. Start reading at `service.py`.

The servers:
    program       Runs the application on uvicorn, with the connection limits.
    connections   Limits what a connection can cost before and between requests. This layer is optional.
    app           Builds the ASGI application.
    grpc/         Serves the Open Inference Protocol over gRPC, if it is given a port.
    protocols/    Translates each API (native, OpenAI, rerank, Open Inference Protocol) onto the service.
    operations    Serves the probes, `/status` and `/metrics`.
    console/      Serves the console and Swagger UI.
    http/         Holds what the routes share: reading a body, headers, responses and errors.

The core, which imports no web framework:
    service       Authenticates, admits, runs and records every inference request.
    calls         Gives a protocol's translation what it needs from a request, on either transport.
    streams       Hands the chunks of a streamed answer to its protocol.
    parsing/      Turns the bytes of a body into an `InferenceRequest`.
    rollouts/     Tests a candidate revision with examples, shadow copies or a share of the requests.
    dispatch/     Sends items to Redis, collects the replies, replays lost items, and applies the breakers.
    telemetry/    Records requests and each key's usage, and reports on the pools.
    models/       Finds models in the registry, checks keys, finds their quotas, and loads and unloads models.
    requests      Defines a request, its options, its caller and its result.
    budget        Limits the memory that requests and answers can hold.
    allocator     Returns freed memory to the system, so that the size of the process follows the budget.

All state belongs to one asyncio event loop, so the gateway has no thread locks. Other threads only parse and
render large bodies, read the key file, render metrics, and return freed memory.
"""
