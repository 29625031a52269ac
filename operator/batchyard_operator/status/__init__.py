"""Derives each resource's status, and writes it.

A status is derived from the plan, the pods and their heartbeats in these steps:

1. `stage_pods` sums up what Kubernetes says about each stage's pods: how many are ready, and why any cannot
   start.
2. `observer` joins that with the heartbeat reports from Redis, which say what each process has loaded. The
   result is one `PoolState` for each pool.
3. `rules` turns a `PoolState`, and for a model its registry entry too, into one `Condition`: Ready,
   Reconciling or Stalled, with a reason and a message. The first rule that applies decides.
4. `serialization` expands that into the JSON of the status, in which exactly one condition is True.
   `writer` stores it if it differs from the stored one, and records an Event if the change matters.

`ModelController.derive_status` runs whenever a model or its pool has changed. Two things outrank step 3
there: first a Secret with no usable key, and then an obstacle that planning found, such as a missing pool.
Some failures outlast the pods that reported them, and `docs/internals/operator.md` has a table of those.

`rollout` follows an update that is being tested, for `status.rollout` and for the Event of each step.
`incidents` finds crashes that are already over, which become Events because no condition would show them.
Only `writer` does I/O.
"""
