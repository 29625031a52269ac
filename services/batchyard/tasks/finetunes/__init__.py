"""Serves many fine-tunes of one base from one copy of its encoder, in batches that mix them.

A fine-tune is a PEFT LoRA adapter, or a full checkpoint that differs from its base only in its head. The
workers see an ordinary checkpoint, in a folder of links. In the infer stage, the shared encoder takes each
row's low-rank factors as inputs, and each row's own head then runs in NumPy. Start with `fetching`.

    fetching          Downloads a fine-tune and its base, and decides whether it can share the encoder.
    bases             Finds a fine-tune's base, fixes it to a version, and checks it.
    layout            Chooses the files of the folder that the processors read.
    task_config       Works out an adapter's architecture and labels.
    member            Describes a model that shares an encoder, and reads its weights.
    model             The model that the infer stage calls.
    encoder           The shared encoder, which is open for as long as it has members.
    factors           Stacks the low-rank factors of a call's rows.
    head_weights      Builds a head from the fine-tune's tensors and the base's.
    heads             Pooling, Dense modules and classifiers, in NumPy.
    adapter           Sorts an adapter's tensors, and checks that they fit the base.
    adapter_config    Decides what adapter_config.json allows.
    architectures     The layers and heads of each model type whose encoder can be shared.
    tensor_files      Reads tensors from files of weights.
"""
