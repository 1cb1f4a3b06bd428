"""Compile a model's layers, and find out whether compiled code really runs."""

import torch


def compile_layers(model):
    """Compile each decoder layer with `aot_eager`. Returns a list that gets an item whenever one of the graphs runs."""
    graphs_run = []

    def backend(graph, example_inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

        def run(*args):
            graphs_run.append(graph)
            return compiled(*args)

        return run

    for layer in model.model.layers:
        layer.compile(backend=backend)
    return graphs_run
