"""Reads a Hugging Face checkpoint's configuration, and decides whether and how it can be served.

A check has two ways to say no. An objection is a sentence about a setting that the fast path does not
understand, and sends the checkpoint to the library path. A refusal is a LoadError, and nothing serves it.

For any checkpoint:

    config                       Reads its small files.
    objections                   Finds the settings that the fast path does not understand.
    known_keys, leftover_keys    The settings that transformers takes, and those that are harmless.
    remote_code, external_code   Control its own code, and code that it takes from another repository.
    weights                      Finds missing or damaged weights without downloading them.
    parts                        Loads its tokenizer, image processor or feature extractor.
    shared_parts, vocabularies   Hold one copy of such a part, or of a vocabulary, for many models.
    timm_config, timm_import     Read timm's checkpoints, and import timm without torchvision.

For one that sentence-transformers has saved:

    sentence_modules             Reads its modules and its settings.
    sentence_tasks               Decides which task it was saved for.
    sentence_config              Reads how the fast path must make its embeddings.
    sentence_support             Finds the objections.
    sentence_refusals            Finds the refusals.
    sentence_architectures       Says how long a text may be, and whether it may be padded.
"""
