"""`tilework devices`: what was found, and why the rest was not."""

from tilework.cli.terminal import say
from tilework.core.errors import DeviceError
from tilework.runtime import Device, device
from tilework.runtime.discovery import KINDS, devices_of, missing_compiler

NAME_WIDTH = max(map(len, KINDS)) + len(":0  ")


def list_devices() -> None:
    for kind in KINDS:
        try:
            found = devices_of(kind)
        except DeviceError as error:
            _row(kind, f"not available: {error}")
        else:
            for each in found:
                _row(each.name, each.description)
                _row("", _details(each))
                if reason := missing_compiler(each):
                    _row("", f"cannot run models: {reason}")
    _row("auto", f"chooses {device('auto').name}")


def _row(name: str, text: str) -> None:
    say(f"{name:{NAME_WIDTH}}{text}")


def _details(found: Device) -> str:
    limits = found.limits
    unit = ("compute unit" if found.is_gpu else "core") + "s" * (limits.compute_units != 1)
    facts = [f"{limits.compute_units} {unit}", limits.compiler]
    if limits.architecture not in found.description:
        facts.insert(0, limits.architecture)
    return "; ".join(facts)
