"""The host operators, which run in NumPy: bookkeeping, strings, and work that is sequential by nature.

`values.py` calls them for a plan. They need no `onnx`, so that a start from the cache can run them.
"""
