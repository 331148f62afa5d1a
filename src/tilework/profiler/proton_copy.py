"""A copy of a profile from which Proton's viewer can work out its `util` metric.

That viewer knows the peak rates of a few GPUs only, by formulas of their clocks, and fails on any other device. So in
the copy each device is disguised as one of those, with clocks for which the formulas give its measured limits.
"""

from typing import Any

from tilework.core.errors import InputError
from tilework.profiler import analysis
from tilework.profiler.analysis import FLOPS_BY_WIDTH, PEAK_BYTE_FLOPS, PEAK_BYTES, PEAK_FLOPS
from tilework.profiler.frames import BYTE_FLOPS, BYTES, FLOPS, Frame, Profile, is_number

# For CUDA's architecture "100", the viewer takes a multiprocessor to do this many 8-bit operations in a cycle, and a
# quarter as many of 32 bits. Memory moves two bits in a cycle for each line of its bus. Clock rates are in kHz.
_ARCHITECTURE, _OPERATIONS_PER_CYCLE, _BUS_WIDTH = "100", 16384, 4


def for_proton(profile: Profile) -> Profile:
    """Copy a profile so that `util` in Proton's viewer is each step's share of the measured limits."""
    numbers: dict[tuple[str, float, float], str] = {}  # of the disguises, by name, 8-bit rate and bandwidth

    def copied(frame: Frame) -> Frame:
        metrics = dict(frame.metrics)
        if frame.is_step:
            kind, number = metrics["device_type"], str(metrics.get("device_id"))
            device = profile.devices.get(kind, {}).get(number, {})
            flops, bandwidth = analysis.peak(device, PEAK_FLOPS), analysis.peak(device, PEAK_BYTES)
            if not (flops and bandwidth):
                raise InputError(
                    f"the profile has no limits for {kind.lower()}:{number}\n"
                    "hint: they are measured on a machine with that device, if a step has flops or bytes"
                )
            # The viewer adds up the times of all widths at fixed ratios, so a step keeps the one that limits it.
            widths = {name: x for name in FLOPS_BY_WIDTH if is_number(x := metrics.pop(name, None))}
            total = metrics[FLOPS] if is_number(metrics.get(FLOPS)) else sum(widths.values())
            on_bytes, byte_flops = widths.get(BYTE_FLOPS, 0), analysis.peak(device, PEAK_BYTE_FLOPS)
            if byte_flops and on_bytes / byte_flops > (total - on_bytes) / flops:
                rate, metrics[BYTE_FLOPS] = byte_flops, on_bytes
            else:
                rate, metrics["flops32"] = 4 * flops, total - on_bytes
            disguise = numbers.setdefault((str(device.get("name", kind)), rate, bandwidth), str(len(numbers)))
            metrics = {BYTES: 0} | metrics | {FLOPS: total, "device_type": "CUDA", "device_id": disguise}
        return Frame(frame.name, metrics, {name: copied(child) for name, child in frame.children.items()})

    root = copied(profile.root)
    root.metrics = dict.fromkeys([FLOPS, "flops32", BYTES], 0) | root.metrics
    return Profile(root, {"CUDA": {number: _disguise(*device) for device, number in numbers.items()}})


def _disguise(name: str, rate: float, bandwidth: float) -> dict[str, Any]:
    clocks = {"clock_rate": rate / _OPERATIONS_PER_CYCLE / 1e3, "memory_clock_rate": bandwidth / 1e3}
    return {"name": f"stand-in for {name}", "arch": _ARCHITECTURE, "num_sms": 1, "bus_width": _BUS_WIDTH, **clocks}
