"""What all built-in tasks share: the base classes, batching, parameters and common answers.

Every processor is a `BuiltinProcessor`. Each model's base class is in the module beside it:

    BuiltinModel                       model
        RowModel                       row_model        Runs an item of several rows in steps.
            NetworkModel               network_model    The fast path, on one of our engines.
        LibraryModel                   library_model    The library path.
            ForwardModel               forward_model    Calls the network on what the processor prepared.
            PipelineModel              pipeline         Calls a pipeline of transformers.
                SteppedPipelineModel   pipeline_steps   Pauses between its forward passes.

`batching` splits a batch into calls. `parameters` and `candidate_labels` check a request, and `labels` and
`vectors` make the answers of classifiers and embedders.
"""
