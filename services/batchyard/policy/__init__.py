"""The rules by which many models share a pool.

Everything here is pure. It is given queue entries, figures and the time, and never touches a tensor, a clock
or Redis, so the tests can run it on a simulated clock.

- `admission` decides which requests a gateway accepts.
- `scheduler` chooses the queue to serve next, by fair share, and `batches` chooses the items of the batch.
- `stream_limits` bounds the streams that run at once.
- `backpressure` limits the tensors that wait between two stages.
- `cache_policy` decides what a process loads and evicts, and `replicas` decides which replica loads a model.
- `watchdog` detects hangs and assigns the blame for a crash, and `poison` decides whether an item is
  replayed.
- `request_stats` computes the rates and latencies of `GET /status`.
"""
