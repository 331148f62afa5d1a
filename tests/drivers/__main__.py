"""`python -m drivers SCRIPT ...` or `python -m drivers -m MODULE ...` runs a program on an imitation of a GPU machine.

Its CUDA devices are the test driver's, and its CUPTI is the test library. Tilework is not installed there, and so the
packages that only Tilework would have brought are missing.
"""

import ctypes
import importlib.metadata
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import toolchains

toolchains.configure()
sys.modules.update(dict.fromkeys(["cachetools", "capstone", "elftools", "platformdirs"]))


def hide_tileworks_metadata() -> None:
    find = importlib.metadata.Distribution.from_name

    def from_name(name: str) -> importlib.metadata.Distribution:
        if name == "tilework":
            raise importlib.metadata.PackageNotFoundError(name)
        return find(name)

    importlib.metadata.Distribution.from_name = from_name


def load_the_test_driver_at_first_use(scratch: str) -> None:
    """Not at once, since the program may fork first."""
    from tilework.runtime import discovery

    devices_of = discovery.devices_of

    def loading(kind: str) -> list[discovery.Device]:
        if kind == "cuda" and discovery.devices_of is loading:
            discovery.devices_of = devices_of
            from drivers import cuda

            discovery._found[kind] = cuda.devices()
            sample_with_the_test_library()
            # The test driver runs only what this process has compiled.
            os.environ["TILEWORK_CACHE"] = tempfile.mkdtemp(dir=scratch)
        return devices_of(kind)

    discovery.devices_of = loading


def sample_with_the_test_library() -> None:
    from drivers import cuda
    from tilework.backends.cuda import cupti
    from tilework.profiler.cuda_sampling import CudaSampler

    find_library, sampling = cupti.library, CudaSampler.sampling

    def library() -> ctypes.CDLL:
        with mock.patch.object(cupti, "library", find_library):  # the test library needs the real one's header
            return cuda.emulated_cupti()

    def announcing(sampler, destinations, launch):
        checksum = ctypes.c_uint64(cupti.checksum(destinations[0].launches.codes[launch]))
        library().expect_launch(checksum, b"kernel", ctypes.c_size_t(100))
        return sampling(sampler, destinations, launch)

    cupti.library, CudaSampler.sampling = library, announcing


def run_program() -> None:
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")


with tempfile.TemporaryDirectory() as folder:
    hide_tileworks_metadata()
    load_the_test_driver_at_first_use(folder)
    run_program()
