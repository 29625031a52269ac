"""The built-in tasks, each a `Processor` and a `Model`, and the loading of those or of a user's own.

The stages call `loading`. `catalog` lists the tasks, and tells which of them a checkpoint is for.

    feature-extraction, sentence-similarity     text_embedding, or dual_embedding for CLIP and SigLIP
    text-classification, text-ranking           text_classification
    token-classification                        token_classification
    image-classification                        image_classification
    image-feature-extraction                    image_embedding, or dual_embedding
    zero-shot-image-classification              dual_embedding
    object-detection                            object_detection
    automatic-speech-recognition                whisper, wav2vec2

A task reads its input with `media`, makes tensors of it with `texts`, `images` or `sounds`, runs a module of
`networks` by way of `network_model`, and shapes the outputs with `answers`.

Only `networks` imports torch at the top. The rest is imported by workers, which must start fast.
The files of `networks` are part of every built engine's key, so any edit there has each model exported again.
"""
