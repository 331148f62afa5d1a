"""LLVM itself: text to an object file, and an object file into this process."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import llvmlite.binding as binding

from tilework.core import forks
from tilework.core.target import Target

_library_numbers = itertools.count()
# llvmlite takes this around each call, also when the garbage collector frees code. It has no public name.
_lock = binding.ffi.lib._lock
forks.wait_for(_lock)


@functools.cache
def _machine(target: Target) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    family = binding.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


def _emit(text: str, target: Target, finish: Callable[[Any, Any], Any]) -> Any:
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        machine = _machine(target)
        module.data_layout = str(machine.target_data)
        module.verify()
        # The vectors are already chosen, and only the loops that ask for it are unrolled.
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
        options.loop_unrolling = False
        with binding.create_pass_builder(machine, options) as passes, passes.getModulePassManager() as manager:
            manager.run(module, passes)
        return finish(machine, module)


def object_code(text: str, target: Target) -> bytes:
    return bytes(_emit(text, target, lambda machine, module: machine.emit_object(module)))


def assembly(text: str, target: Target) -> str:
    return str(_emit(text, target, lambda machine, module: machine.emit_assembly(module)))


@functools.cache
def _jit() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(use_jit_link=True)


class Library:
    """An object file, linked into this process until this object goes."""

    def __init__(self, code: bytes, *names: str) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        with _lock:  # so that two threads do not make a JIT each
            self._tracker = builder.link(_jit(), f"tilework{next(_library_numbers)}")
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in names}
