"""Language models from GGUF and safetensors files. They need the `llm` extra."""

from tilework.llm.engine import Sequence
from tilework.llm.generation import Generation
from tilework.llm.loading import load
from tilework.llm.model import Model

__all__ = ["Generation", "Model", "Sequence", "load"]
