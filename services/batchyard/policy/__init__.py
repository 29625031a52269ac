"""The rules by which many models share a pool.

Nothing here does I/O or reads a clock. The rules are given queue entries, figures and the time, so the tests
can run them on a simulated clock.

- `admission` decides which requests a gateway accepts, and `blocks` which items of a list travel together.
- `scheduler` chooses the queue to serve next, by fair share, and `batches` chooses the items of the batch.
  `costs` learns how many of them fit in its time.
- `turns` shortens a busy model's batches beside a quiet one, and says when a batch has overrun. `occupancy`
  decides which batches may run side by side.
- `stream_limits` bounds the streams that run at once.
- `backpressure` limits the tensors that wait between two stages.
- `siblings` decides which fine-tunes share a batch, and adds up their usage.
- `cache_policy` decides what a process loads, and `evictions` what it evicts, from the state in
  `cache_entries`. `replicas` decides which replica loads a model.
- `watchdog` detects hangs and `blame` decides what caused a death, both from a `process_activity`. `poison`
  decides whether an item is replayed, and `breaker` cuts off a model or a key that keeps causing deaths.
- `shadow_pacing` decides when a gateway sends the copies of a rollout in shadow mode.
- `request_stats` computes the rates and latencies of `GET /status`, `faults` finds the model and the stage
  at fault, and `summary` puts that and any other problem into words.
"""
