"""`--plugin` where there is no single compile to give a plugin to: for `quantize`, and `profile` of a script."""

from collections.abc import Sequence
from pathlib import Path

from tilework.api.plugins import read_plugins
from tilework.core.errors import InputError
from tilework.core.options import PROCESS_OPERATORS


def define_operators(paths: Sequence[Path], hint: str) -> None:
    """Define the plugins' operators for the whole process. A plugin with bindings is refused, with this hint."""
    for plugin in read_plugins(paths):
        from tilework.compiler.plugins import load_plugin  # a profiled script may otherwise never need the compiler

        loaded = load_plugin(plugin)
        if loaded.bindings:
            raise InputError(
                f"the plugin {plugin.path} has BINDINGS, which hold for one model, and here a plugin can only define "
                f"operators\nhint: {hint}"
            )
        PROCESS_OPERATORS.update(loaded.operators)
