"""The graph IR: a whole model as a dataflow graph of tensors.

`nodes` and `scans` define the operations, `evaluate` gives their meaning in NumPy, and `printer` shows a graph as text.
The importer makes graphs with `builder`, and `passes` optimizes them with the rule driver in `rewrite`.
"""
