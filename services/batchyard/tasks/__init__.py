"""The built-in tasks, and the loading of a built-in or custom model.

    catalog, descriptor     The list of tasks, and what other packages know about each. They are plain data.
    detection               Decides which task a checkpoint performs.
    loading/                Turns a revision into a processor or a model.
    checked_model           Checks that a model keeps to the `Model` interface.
    examples, samples       The test before a cutover: a model's declared examples, and its task's sample.
    answer_comparison/      Decides whether two revisions' answers agree.
    json_difference         Finds where two JSON values differ.
    text/, vision/, audio/  One module for each task, with its descriptor, and what those tasks share.
    base/                   The base classes, batching, parameters, and answers that several tasks give.
    media/                  Decodes the text, image or audio that a caller sent.
    checkpoints/            Reads a checkpoint's configuration, and finds what the fast path cannot serve.
    networks/               The torch modules that the engines run.
    finetunes/              Serves adapters and heads from one shared copy of their base.
    files/                  Serves a model that is one file, such as an ONNX graph or a scikit-learn forest.
    custom/                 Imports and checks a user's own classes.

A task's processor decodes a request and makes tensors of it. Its model splits a batch into calls, where a
call is one forward pass of a network. The processor then turns the outputs into an answer.

Only `networks`, `text.per_token_network` and `text.library.route` import torch at the top of a file. Workers
import everything else, and must start quickly.

An ONNX export's key includes the bytes of `networks`, and of the folder of the module that builds the model's
network. An edit to either therefore makes the model be exported again.
"""
