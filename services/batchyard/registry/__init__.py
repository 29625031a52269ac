"""Turns declared resources into the registry, which is the list of served models that Redis holds.

The operator and `batchyard serve` read resources from different places and run pools in different ways,
but they decide by the same rules. Those rules are here, and none of them does any I/O:

- `planning` says which model owns a name, and which pool runs a model.
- `revisions` gives an id to each version of a model.
- `rollouts` takes a model from its spec to the revision that serves it, and makes the cutover.
- `candidates` takes an update through its tests, `promotion` judges it by its live traffic, and `progress`
  describes that for users.
- `readiness` says whether a revision is loaded, or has failed to load.
- `autoscaling` says how many replicas each stage of a pool needs.

The gateway uses `naming` to find a model in the registry, and `keys` to check a caller's API key.
"""
