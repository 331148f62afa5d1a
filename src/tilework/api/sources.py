"""Turns each kind of model that `tilework.compile` takes into a `ModelSource`."""

from typing import Any

from tilework.api.hub_paths import downloaded
from tilework.core.errors import InputError
from tilework.executor.model_source import ModelSource
from tilework.system.forks import lazy_imports


def model_source(given: Any, example: Any = None) -> ModelSource:
    """Make a source from a path, a name on the hub, bytes, a `ModelProto`, or a model of PyTorch's.

    `example` holds the inputs with which a `torch.nn.Module` is exported.
    """
    # Asking by name keeps torch out of programs that do not use it.
    if any(kind.__module__.partition(".")[0] == "torch" for kind in type(given).__mro__):
        with lazy_imports():
            from tilework.api.torch_export import exported_source

        return exported_source(given, example)
    if example is not None:
        raise InputError(f"example is only for a torch.nn.Module, not for {type(given).__name__}")
    return ModelSource.of(downloaded(given))
