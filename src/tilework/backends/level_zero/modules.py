"""Loads SPIR-V or a native binary as a Level Zero module."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char, c_char_p, c_size_t, c_void_p
from typing import NamedTuple

from tilework.backends.level_zero import api
from tilework.backends.level_zero.api import ZE
from tilework.backends.level_zero.device import Gpu
from tilework.core.errors import DeviceError, ErrorCode
from tilework.runtime.adapter import BuildFailure

_REFUSALS = (ErrorCode.PROGRAM_BUILD_FAILURE, ErrorCode.INVALID_BINARY, ErrorCode.INVALID_ARGUMENT)


class Loaded(NamedTuple):
    module: int
    log: str


def from_native(gpu: Gpu, code: bytes, flags: Sequence[str]) -> Loaded:
    description = _describe(code, flags)
    description.format = ZE.MODULE_FORMAT_NATIVE
    return _load(gpu, description)


def from_spirv(gpu: Gpu, parts: Sequence[tuple[bytes, Sequence[str]]]) -> Loaded:
    """Build and link SPIR-V modules, each given with its flags, into one module."""
    exact = ["-ze-fp32-correctly-rounded-divide-sqrt"] * ("exact_division" in gpu.limits.features)
    each = [_describe(code, [*exact, *flags]) for code, flags in parts]
    several = api.ze_module_program_exp_desc_t(
        count=len(parts),
        inputSizes=(c_size_t * len(parts))(*(part.inputSize for part in each)),
        pInputModules=(c_char_p * len(parts))(*(code for code, _ in parts)),
        pBuildFlags=(c_char_p * len(parts))(*(part.pBuildFlags for part in each)),
    )
    if len(parts) > 1:
        each[0].pNext = ctypes.addressof(several)
    return _load(gpu, each[0])


def _describe(code: bytes, flags: Sequence[str]) -> api.ze_module_desc_t:
    return api.ze_module_desc_t(
        format=ZE.MODULE_FORMAT_IL_SPIRV, inputSize=len(code), pInputModule=code, pBuildFlags=" ".join(flags).encode()
    )


def _load(gpu: Gpu, description: api.ze_module_desc_t) -> Loaded:
    ze, module = gpu.ze, c_void_p()
    log = _logged(ze, "zeModuleCreate", gpu.context, gpu.handle, description, byref(module))
    assert module.value
    try:
        # A driver accepts undefined symbols in the hope of a dynamic link, whose log then names them.
        flags = ze.properties("zeModuleGetProperties", module.value, api.ze_module_properties_t).flags
        if flags & ZE.MODULE_PROPERTY_FLAG_IMPORTS:
            _logged(ze, "zeModuleDynamicLink", 1, byref(module))
    except BaseException:
        ze.call("zeModuleDestroy", module)
        raise
    return Loaded(module.value, log)


def _logged(ze: api.Loader, name: str, *arguments: object) -> str:
    """Call a function whose last parameter gives a build log, and return the log's text."""
    log, text, failure = c_void_p(), "", None
    try:
        ze.call(name, *arguments, byref(log))
    except DeviceError as error:
        failure = error
    if log:
        text = ze.array("zeModuleBuildLogGetString", log, of=c_char).value.decode(errors="replace").strip()
        ze.call("zeModuleBuildLogDestroy", log)
    if failure is not None:
        raise BuildFailure(text or str(failure)) if failure.code in _REFUSALS else failure
    return text
