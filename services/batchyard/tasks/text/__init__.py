"""The tasks that take text. A module that assigns `TASK` is one task, and these support them:

tokenizer                           Turns a text into token ids.
processor                           The base class of the processors that need only a tokenizer.
prompts, input_types                Choose the prompt that goes before a text.
modes, inspection                   Tokenise, decode or describe a model, in place of its usual answer.
embedding_model, per_token_network  Run a dense embedder on the fast path.
entities, token_library             Find entities, on the fast path and on the library path.
token_rows                          The base class of the pipeline models that take token ids.
library/                            The library path of sentence-transformers.
"""
