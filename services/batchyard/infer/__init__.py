"""The infer program: it holds the weights, and runs batches from all the models of its pool."""
