"""The Open Inference Protocol over gRPC, on the gateway's event loop. It is imported only if it has a port.

server     Listens on the port, and drains on SIGTERM.
methods    Answers the unary calls.
streams    Answers `ModelStreamInfer`, which carries many requests and the chunks of streaming models.
health     Answers gRPC's standard health checks.
call       Adapts one inference request to the inference service.
chunks     Translates between tensors and a streaming model's JSON.
tensors    Translates between protobuf messages and the tensors that `protocols.oip` works on.
rpc        Reads a call's metadata, and ends it with a status.
uploads    Limits how many messages are being received at once.
open_calls Limits how many streams and health watches are open.
messages   Loads the message classes, and parses messages within the limits.
"""
