"""Imports a model that is not one graph, as a `Function` of `graph/regions.py`.

The `Converter` takes as many nodes as it can into one graph. What stops it is an If, a Loop, a host operator, or a
value that it needs at compile time. That becomes a step, and the next graph starts after it.

- `walk.py` goes through a scope in that way, and `branches.py`, `loops.py` and `stacks.py` convert If and Loop.
- `cases.py` builds one graph, for what is expected of the ranks, signs and sizes that reach it.
- `builder.py` collects a region's steps, and joins the results of regions that take each other's place.
- `values.py` has what is known of a value between graphs, and `predictions.py` predicts the types of host values.
"""
