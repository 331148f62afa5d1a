"""What a kernel's `launch_metadata` function is told about a launch."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from tilework.language.compiled import CompiledKernel
from tilework.language.launch import OPTIONS

# Triton's defaults. The last two are results of its compiler, and have no counterpart here.
_DEFAULTS = {"num_warps": 4, "num_stages": 3, "num_ctas": 1, "cluster_dims": (1, 1, 1), "shared": 0}


class KernelMetadata(SimpleNamespace):
    """A compiled kernel's `name` and `asm`, with Triton's launch options as the caller gave them."""

    def __init__(self, compiled: CompiledKernel, options: Mapping[str, Any]) -> None:
        super().__init__(name=compiled.name, **dict.fromkeys(OPTIONS) | _DEFAULTS | dict(options))
        self._compiled = compiled

    @property
    def asm(self) -> dict[str, str]:
        return self._compiled.asm


def describe_launch(
    describe: Callable[..., Any],
    grid: tuple[int, ...],
    compiled: CompiledKernel,
    given: dict[str, Any],
    keywords: Mapping[str, Any],
) -> Any:
    """Call a kernel's `launch_metadata`. `given` holds its arguments, and `keywords` those of the call as written."""
    options = {name: x for name, x in {**given, **keywords}.items() if name in OPTIONS}
    return describe(grid, KernelMetadata(compiled, options), given)
