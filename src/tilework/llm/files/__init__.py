"""Reading GGUF files and folders of safetensors into a `Config`, `Weights` and a tokenizer."""
