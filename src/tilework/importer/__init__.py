"""Reads an ONNX model into the graph IR. Start at `import_model`, in `models.py`.

A node such as Conv takes these steps:

- `loading.py` opens and parses the model, and `limits.py` refuses one that is too large or too deep.
- `scopes.py` sorts the nodes, finds the constant ones, and looks each operator up in `registry.py`.
- `convert.py` calls each operator's definition in order, and collects the graph.
- `operators/` has the definitions, one file for each family. `operators/conv.py` builds the IR's `Conv` node.

Those steps share three helpers:

- `data_dependent_sizes.py` reads the operands that must be known at compile time, such as shapes and axes.
- `element_types.py` maps ONNX's element types, and emulates those that kernels lack.
- `node_names.py` names nodes, and walks subgraphs.

Only some models need the rest:

- `large_tensors.py` reads large weights from the model's file straight into arrays.
- `formats.py` reads ONNX's text forms, and says what a file is that holds no model.
- `external_data.py` reads weights from files beside the model.
- `local_functions.py` inlines the model's own functions.
- `function_bodies.py` expands an operator that has no definition here into the body that ONNX gives it.
- `legacy.py` upgrades nodes from before opset 7.
- `caches.py` finds the outputs that can share an input's buffer, as a key-value cache does.
- `string_labels.py` takes the strings out of a classifier, so that it can be compiled.
- `regions/` imports a model with control flow, host operators or sizes from data, which is not one graph.
- `as_loops.py` rewrites Scan and SequenceMap as loops.

`declared_types.py` reads a value's declared type, and `declarations.py` a model's inputs, outputs and metadata.
"""

from tilework.importer.models import import_model

__all__ = ["import_model"]
