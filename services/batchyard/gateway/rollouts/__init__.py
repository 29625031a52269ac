"""Tests a model's candidate with examples and with live traffic, and records the evidence.

The decision is not made here: the operator or `batchyard serve` reads the evidence from Redis.

- Examples. `examples` finds the candidates that are due, and `examples_calls` runs the test on one. It sends
  its requests through `candidate_calls`, as the gateway's own.
- Live traffic. `traffic` passes each request to the model's `canary` or `shadow`. Both run a request on the
  candidate with `candidate_runs`, and count the outcome in `evidence`. In shadow mode, `copies` builds and
  compares the copies, and `copy_sender` paces them.
"""
