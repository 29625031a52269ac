"""Derives each resource's status, and writes it.

A status is derived from the plan, the pods and their heartbeats in these steps:

1. `stage_pods` sums up what Kubernetes says about each stage's pods: how many are ready, and why any cannot
   start.
2. `observer` joins that with the heartbeat reports from Redis, which say what each process has loaded. The
   result is one `PoolState` for each pool.
3. `rules` turns a `PoolState`, and for a model its registry entry too, into one `Condition`: Ready,
   Reconciling or Stalled, with a reason and a message. The first rule that applies decides.
4. `serialization` expands that into the JSON of the status, in which exactly one condition is True.
5. `writer` writes the status if it differs from the stored one, and records an Event if the change matters.

`ModelController.derive_status` runs whenever a model or its pool has changed. Three things override step 3
there, the strongest first: a Secret with no usable key; an obstacle that planning found, such as a missing
pool; and a stored failure that still holds. A pinned or dedicated model's failed load outlasts scaling to
zero, and a restarted operator keeps a failed check or load until the pods have reported. Separately,
`observer` remembers a pod's failure after the pod has gone, until the operator restarts.

`incidents` finds crashes that are already over, which become Events because no condition would show them.
Only `writer` does I/O.
"""
