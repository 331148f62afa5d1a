"""Tilework's devices under the names of execution providers."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tilework import runtime
from tilework.core.errors import CompileError, DeviceError
from tilework.system.forks import lazy_imports

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]] | None
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]] | None
Loaded = TypeVar("Loaded")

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
    """List the providers whose device works here, the best first. A driver that runs on the CPU comes after the CPU.

    No driver is started in this process, so its forked children can still use a GPU.
    """
    with lazy_imports():
        from tilework.runtime.survey import usable_kinds

    is_gpu = usable_kinds()
    found = {name: is_gpu[kind] for name, kind in _KINDS.items() if kind in is_gpu}
    return [*(name for name in found if found[name]), CPU, *(name for name in found if not found[name])]


def get_device() -> str:
    return "CPU" if get_available_providers()[0] == CPU else "GPU"


def load_on_first(
    providers: Providers, options: ProviderOptions, load: Callable[[str], Loaded], fallback: bool = True
) -> tuple[Provider, Loaded]:
    """Call `load` with each provider's device in turn, and last with the CPU, until it succeeds.

    A provider that is passed over gives a warning. Without `fallback`, so does one whose device is absent, but the
    error of `load` is raised. If no provider is named, TILEWORK_DEVICE decides, and nothing else is tried.
    """
    if not providers:
        return (provider := _default()), load(provider.device)
    listed = [providers] if isinstance(providers, str) else list(providers)
    if options and (isinstance(options, Mapping) or len(options) != len(listed)):
        warnings.warn("provider_options is ignored, since it is not a list as long as providers", stacklevel=4)
        options = None
    for at, each in enumerate(listed):
        try:
            provider = _resolve(each, options[at] if options else None)
        except DeviceError as error:
            warnings.warn(f"the provider {each!r} is not available, so it is passed over: {error}", stacklevel=4)
            continue
        if provider.name == CPU:
            break
        try:
            return provider, load(provider.device)
        except (CompileError, DeviceError) as error:
            if not fallback:
                raise
            warnings.warn(f"the provider {each!r} cannot load the model, so it is passed over: {error}", stacklevel=4)
    return Provider(CPU, "cpu", {}), load("cpu")


def _resolve(entry: object, options: object) -> Provider:
    """Resolve a provider's name, or a pair of name and options. Raises `DeviceError` if it is not available.

    As in ONNX Runtime, a malformed entry counts as not available.
    """
    name, given = entry if isinstance(entry, tuple | list) and len(entry) == 2 else (entry, options)
    if name == CPU:
        return Provider(CPU, "cpu", {})
    if not (isinstance(name, str) and name in _KINDS):
        raise DeviceError(f"the providers are {', '.join(_KINDS)}")
    if not isinstance(given, Mapping | None):
        raise DeviceError(f"its options are a dict, not {given!r}")
    with lazy_imports():
        from tilework.runtime.discovery import device_for_models

    settings = {"device_id": "0"} | {str(key): str(value) for key, value in (given or {}).items()}
    return Provider(name, device_for_models(f"{_KINDS[name]}:{settings['device_id']}").name, settings)


def _default() -> Provider:
    name = os.environ.get("TILEWORK_DEVICE") or "cpu"
    if name != "cpu" and (found := runtime.device(name)).kind != "cpu":
        provider = next(each for each, kind in _KINDS.items() if kind == found.kind)
        return Provider(provider, found.name, {"device_id": found.name.partition(":")[2]})
    return Provider(CPU, "cpu", {})
