"""Tilework's devices under the names of execution providers."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilework import runtime
from tilework.core.errors import DeviceError

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None

CPU = "CPUExecutionProvider"
_KINDS = {
    "CUDAExecutionProvider": "cuda",
    "MIGraphXExecutionProvider": "hip",
    "ROCMExecutionProvider": "hip",
    "LevelZeroExecutionProvider": "level_zero",
    "OpenCLExecutionProvider": "opencl",
    CPU: "cpu",
}


class Provider(NamedTuple):
    """An execution provider's name and options, with the Tilework device that serves it."""

    name: str
    device: str
    options: dict[str, str]


def get_all_providers() -> list[str]:
    return list(_KINDS)


def get_available_providers() -> list[str]:
    """List the providers whose device works here, the best first. A driver that runs on the CPU comes after the CPU."""
    found = {name: is_gpu for name, kind in _KINDS.items() if name != CPU and (is_gpu := _is_gpu(kind)) is not None}
    return [*(name for name in found if found[name]), CPU, *(name for name in found if not found[name])]


def get_device() -> str:
    return "CPU" if get_available_providers()[0] == CPU else "GPU"


def _is_gpu(name: str) -> bool | None:
    """Whether the named device is a GPU, or None if there is no such device."""
    try:
        return runtime.device(name).is_gpu
    except DeviceError:
        return None


def choose(providers: Providers, options: ProviderOptions) -> Provider:
    """Choose the first provider that works, or else the CPU. If none is named, TILEWORK_DEVICE decides."""
    if not providers:
        return _default()
    listed = [providers] if isinstance(providers, str) else list(providers)
    if options and (isinstance(options, Mapping) or len(options) != len(listed)):
        warnings.warn("provider_options is ignored, since it is not a list as long as providers", stacklevel=4)
        options = None
    for at, each in enumerate(listed):
        if provider := _working(each, options[at] if options else None):
            return provider
        warnings.warn(f"the provider {each!r} is not available, so it is passed over", stacklevel=4)
    return Provider(CPU, "cpu", {})


def _working(entry: object, options: object) -> Provider | None:
    """Resolve a provider's name, or a pair of name and options. Returns None if it is not available.

    As in ONNX Runtime, a malformed entry is not an error.
    """
    name, given = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, options)
    if name == CPU:
        return Provider(CPU, "cpu", {})
    if not (isinstance(name, str) and name in _KINDS and isinstance(given, Mapping | None)):
        return None
    settings = {"device_id": "0"} | {str(key): str(value) for key, value in (given or {}).items()}
    device = f"{_KINDS[name]}:{settings['device_id']}"
    return None if _is_gpu(device) is None else Provider(name, device, settings)


def _default() -> Provider:
    name = os.environ.get("TILEWORK_DEVICE") or "cpu"
    if name != "cpu" and (found := runtime.device(name)).kind != "cpu":
        provider = next(each for each, kind in _KINDS.items() if kind == found.kind)
        return Provider(provider, found.name, {"device_id": found.name.partition(":")[2]})
    return Provider(CPU, "cpu", {})
