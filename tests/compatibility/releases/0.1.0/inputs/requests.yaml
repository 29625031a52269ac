# These requests are sent in order. `ignore` lists the keys of an answer whose values vary, or `body` for all
# of it. The wording of errors is never compared. Those marked `serve` are also sent to `batchyard serve`.
hub: {to: POST /models/from-hub, json: {inputs: 1 2}, serve: true}
bucket: {to: POST /models/from-bucket, json: {inputs: 1 2}, serve: true}
claim:
  {to: POST /models/from-claim, json: {inputs: 1 2}, headers: {Authorization: Bearer key-for-one}, serve: true}
config map:
  to: POST /v2/models/from-config-map/infer
  json: {id: mine, inputs: [{name: x, datatype: FP32, shape: [1, 2], data: [1, 2]}]}
  serve: true
revision before a failed edit: {to: POST /models/badly-edited, json: {inputs: 1 2}}
alias, list and parameters:
  to: POST /models/org/Code
  json: {inputs: ["1", 2 3], parameters: {offset: 10, repeat: 5000}}
  headers: {Batchyard-Priority: high, Batchyard-Timeout: "200"}
bytes: {to: POST /models/from-hub, content: 4 5}
upload: {to: POST /models/from-hub, files: {file: 6 7}}
stream: {to: POST /models/stream, json: {inputs: 1 2, stream: true}}
truncated text: {to: POST /models/embedder, json: {inputs: [a cat, a dog a dog a dog a dog a dog]}}
embed text: {to: "POST /embed-text?text=cat&model=embedder"}
embed image: {to: POST /embed-image, content: no model takes it}

unload: {to: POST /models/from-bucket/unload, ignore: [memory_bytes]}
load: {to: POST /models/from-bucket/load, ignore: [memory_bytes]}
model: {to: GET /models/from-hub, ignore: [memory_bytes]}
models: {to: GET /models, ignore: [memory_bytes, state, loads, engine, queued]}

invalid input: {to: POST /models/from-hub, json: {inputs: 1}}
model error: {to: POST /models/from-hub, json: {inputs: not numbers}}
malformed request: {to: POST /models/from-hub, json: {wrong: 1}}
too many items: {to: POST /models/from-hub, json: {inputs: ["1", "2", "3", "4"]}}
unknown model: {to: POST /models/nobody, json: {inputs: "1"}}
wrong key: {to: POST /models/from-claim, json: {inputs: "1"}, headers: {Authorization: Bearer wrong}}

openai embeddings: {to: POST /v1/embeddings, json: {model: embedder, input: [a cat], dimensions: 2}}
openai models: {to: GET /v1/models, ignore: [body]}
openai model: {to: GET /v1/models/embedder}
rerank texts: {to: POST /rerank, json: {model: ranker, query: cat, texts: [a dog, a cat]}}
rerank v1:
  {to: POST /v1/rerank, json: {model: ranker, query: cat, documents: [a dog], return_documents: true}, ignore: [id]}
rerank v2:
  {to: POST /v2/rerank, json: {model: ranker, query: cat, documents: [a dog, a cat], top_n: 1}, ignore: [id]}

v2 server: {to: GET /v2, ignore: [version]}
v2 live: {to: GET /v2/health/live}
v2 ready: {to: GET /v2/health/ready}
v2 model: {to: GET /v2/models/from-config-map}
v2 model ready: {to: GET /v2/models/from-config-map/ready}
v2 config: {to: GET /v2/models/from-config-map/config}
v2 generate: {to: POST /v2/models/stream/generate, json: {text_input: 1 2}}
v2 generate stream: {to: POST /v2/models/stream/generate_stream, json: {text_input: 1 2}}
v2 index: {to: POST /v2/repository/index, json: {}, ignore: [state, reason]}
v2 unload: {to: POST /v2/repository/models/stream/unload, json: {}}
v2 load: {to: POST /v2/repository/models/stream/load, json: {}}

health: {to: GET /healthz}
readiness: {to: GET /readyz}
status: {to: GET /status, ignore: [body]}
metrics: {to: GET /metrics}
console: {to: GET /}
docs: {to: GET /docs}
