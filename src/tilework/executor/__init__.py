"""Runs compiled plans. It imports neither the compiler nor `onnx`, so a start from the cache pays for neither."""
