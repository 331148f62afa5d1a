"""Tilework's devices under the names of execution providers."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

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
    name: str
    device: str
    options: dict[str, str]


def get_all_providers() -> list[str]:
    return list(_KINDS)


def get_available_providers() -> list[str]:
    """Those whose device works here, the best first: a driver that only runs on the CPU comes after the CPU."""
    found = {name: is_gpu for name, kind in _KINDS.items() if name != CPU and (is_gpu := _is_gpu(kind)) is not None}
    return [*(name for name in found if found[name]), CPU, *(name for name in found if not found[name])]


def get_device() -> str:
    return "CPU" if get_available_providers()[0] == CPU else "GPU"


def _is_gpu(name: str) -> bool | None:
    """None if there is no such device."""
    from tilework.runtime import device

    try:
        return device(name).is_gpu
    except DeviceError:
        return None


def choose(providers: Providers, options: ProviderOptions) -> Provider:
    """The first that works, and else the CPU. With none named, TILEWORK_DEVICE decides."""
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
    """An entry is a name, or a name with its options. As in ONNX Runtime, a malformed one is no error."""
    name, given = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, options)
    if name == CPU:
        return Provider(CPU, "cpu", {})
    if not (isinstance(name, str) and name in _KINDS and isinstance(given, Mapping | None)):
        return None
    settings = {"device_id": "0"} | {str(key): str(value) for key, value in (given or {}).items()}
    device = f"{_KINDS[name]}:{settings['device_id']}"
    return None if _is_gpu(device) is None else Provider(name, device, settings)


def _default() -> Provider:
    if (name := os.environ.get("TILEWORK_DEVICE") or "cpu") != "cpu":
        from tilework.runtime import device

        if (found := device(name)).kind != "cpu":
            provider = next(each for each, kind in _KINDS.items() if kind == found.kind)
            return Provider(provider, found.name, {"device_id": found.name.partition(":")[2]})
    return Provider(CPU, "cpu", {})
