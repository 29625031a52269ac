"""All of Batchyard's communication with Redis.

Each kind of program has its own client: `GatewayClient`, `StageClient`, `SupervisorClient`, and
`ControlClient` for the operator and `batchyard serve`. Python makes the decisions, and one Lua script in
`scripts/` makes each change of state atomically. `scripts/parts/` holds the code that they share, and
`keys.lua` there describes the keys.

`submission` holds what a gateway submits. `large_bodies` and `stored_answers` carry large data in pieces.
Gateways share the circuit breakers through `breaker_client`, and the evidence about candidates through
`rollout_client`. `file_errors` tells them of the mistakes in the files of `batchyard serve`.

An item's life in Redis has four steps:

1. A gateway *submits* the item to a queue of the preprocess stage.
2. A stage process takes a *snapshot* of its queues, chooses one, and *claims* items from it. If
   only one is waiting, the snapshot may claim it.
3. The process keeps its claimed items for as long as its heartbeat renews its *lease*. If the lease expires,
   the items are reported lost, and their gateway submits them again.
4. The process *commits* each item, either to a queue of the next stage or as a reply to its gateway.

An idle process blocks on its own *wakeup queue*, and a script that adds work *notifies* it there.

Each client's connections form a `ConnectionGroup`, which checks the server that they reach, and drops them
all after a failover. A gateway or a stage process waits in blocking reads, so it also runs a
`FailoverDetector`.
"""
