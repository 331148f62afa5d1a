"""The graph IR, its builder, its NumPy evaluator and its passes."""
