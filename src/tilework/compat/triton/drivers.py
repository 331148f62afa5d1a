"""Triton's driver queries, answered for the device that TILEWORK_DEVICE names."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from tilework.core.target import CpuTarget
from tilework.runtime.backend import find_backend
from tilework.runtime.timing import do_bench


@dataclass(frozen=True)
class GPUTarget:
    """A device, as Triton describes one. Libraries take `backend` to say which of PyTorch's devices has the tensors."""

    backend: str
    arch: int | str
    warp_size: int


class Driver:
    """What `triton.runtime.driver.active` is."""

    @property
    def utils(self) -> "Driver":
        return self

    def get_current_target(self) -> GPUTarget:
        target = find_backend(None).target
        if isinstance(target, CpuTarget):
            return GPUTarget("cpu", target.architecture, 1)
        if target.dialect == "cuda":
            return GPUTarget("cuda", int("".join(filter(str.isdigit, target.architecture))), target.warp)
        # An OpenCL device takes its tensors from the host.
        return GPUTarget("hip" if target.dialect == "hip" else "cpu", target.architecture, target.warp)

    def get_active_torch_device(self) -> Any:
        on_host = self.get_current_target().backend == "cpu"
        return importlib.import_module("torch").device("cpu" if on_host else f"cuda:{self.get_current_device()}")

    def get_device_interface(self) -> Any:
        return getattr(importlib.import_module("torch"), self.get_active_torch_device().type)

    def get_current_device(self) -> int:
        return int(os.environ.get("TILEWORK_DEVICE", "").partition(":")[2] or 0)

    def get_current_stream(self, device: int | None = None) -> int:
        """The default stream. A launch has ended when it returns, so streams do not matter."""
        return 0

    def get_benchmarker(self) -> Callable[..., Any]:
        return do_bench

    def get_device_properties(self, device: int | None = None) -> dict[str, int]:
        """The sizes by which libraries choose tiles and grids. A CPU's are its threads and a core's second cache."""
        backend = find_backend(None)
        target = backend.target
        if isinstance(target, CpuTarget):
            return {"multiprocessor_count": backend.workers(None), "max_shared_mem": target.l2_bytes, "warpSize": 1}
        return {
            "multiprocessor_count": target.compute_units,
            "max_shared_mem": target.shared_bytes,
            "warpSize": target.warp,
        }


driver = SimpleNamespace(active=Driver())


def set_allocator(allocator: Callable[..., Any]) -> None:
    """Accept Triton's allocator for tensor descriptors, which need none here."""
