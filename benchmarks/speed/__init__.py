"""Compares Batchyard's speed with other servers, with the bare engine, and with other revisions of itself.

A scenario picks one of the `workloads`, starts some `contestants`, runs them in interleaved rounds with
`comparison`, and prints the results with `reports`.
"""
