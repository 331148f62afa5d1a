"""The part of `onnxruntime.transformers` that clients need to run a model. Its optimizers and exporters are absent."""
