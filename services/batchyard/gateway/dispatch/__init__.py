"""Sends a request's items to the stages through Redis, collects the replies, and replays lost items.

The inference service hands over an `admitted.AdmittedRequest`. Start reading at `inflight`.

    runner       Knows every request in flight, and runs each under `breakers`, the circuit breakers.
    inflight     Is the state machine of one request: its revision, its deadline and its end.
    items        Tracks that request's items, and replays the lost ones. `payloads` builds their messages.
    dispatcher   Submits the items of all requests together, and hands each reply to its request.
    fetcher      Reads the large answers that replies only announce.
    chunks       Counts answers against the memory budget, and puts a stream's chunks in order.

`refusals` and `timeouts` build the errors for a request that Redis refuses, or that misses its deadline.
"""
