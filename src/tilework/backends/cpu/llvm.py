"""The calls to LLVM: compiling IR text to an object file or assembly, and linking an object file into this process."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from tilework.backends.cpu.llvm_library import binding
from tilework.core.target import CpuTarget
from tilework.system import forks
from tilework.system.shortage import require_memory

if sys.platform == "win32":
    from tilework.backends.cpu.coff import CoffObject
    from tilework.system.windows import CodePages, symbol_address

# A module that starts with this comment is only tidied, not optimized. That halves the time to compile it.
FEW_PASSES = "; few passes"
_LIBRARIES_PER_JIT = 32  # starting one costs as much as two links
# LLVM aborts when an allocation fails, so there must be room before it is called.
_LINK_BYTES, _COMPILE_BYTES, _BYTES_PER_CHARACTER = 4 << 20, 16 << 20, 100
# llvmlite takes this around each call, also when the garbage collector frees code. It has no public name.
_lock = binding.ffi.lib._lock
forks.wait_for(_lock)


@functools.cache
def _machine(target: CpuTarget) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()  # without it, inline assembly ends the process
    family = binding.Target.from_triple(target.triple)
    return family.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


def _few_passes() -> Any:
    manager = binding.create_new_module_pass_manager()
    manager.add_simplify_cfg_pass()
    manager.add_instruction_combine_pass()
    manager.add_simplify_cfg_pass()
    return manager


def _emit(text: str, target: CpuTarget, finish: Callable[[Any, Any], Any]) -> Any:
    """Parse, verify and optimize a module, then return what `finish` makes of the target machine and the module."""
    require_memory(_COMPILE_BYTES + _BYTES_PER_CHARACTER * len(text), "compiling a kernel")
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        machine = _machine(target)
        module.data_layout = str(machine.target_data)
        module.verify()
        # The vectors are already chosen, and only the loops that ask for it are unrolled.
        options = binding.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
        options.loop_unrolling = False
        with binding.create_pass_builder(machine, options) as passes:
            manager = _few_passes() if text.startswith(FEW_PASSES) else passes.getModulePassManager()
            try:
                manager.run(module, passes)
            finally:
                binding.NewPassManager._dispose(manager)  # its `close` inherits the wrong one, and leaks 50 kB
                manager.detach()
        return finish(machine, module)


def object_code(text: str, target: CpuTarget) -> bytes:
    return bytes(_emit(text, target, lambda machine, module: machine.emit_object(module)))


def assembly(text: str, target: CpuTarget) -> str:
    return str(_emit(text, target, lambda machine, module: machine.emit_assembly(module)))


class _Linker:
    """Links libraries, starting a new JIT after every few.

    llvmlite frees code only with the whole JIT, which lives as long as its last library.
    """

    def __init__(self) -> None:
        self._jit: Any = None
        self._linked = 0

    def link(self, builder: Any) -> Any:
        with _lock:
            if self._linked % _LIBRARIES_PER_JIT == 0:
                binding.initialize_native_target()
                binding.initialize_native_asmprinter()
                self._jit = binding.create_lljit_compiler(use_jit_link=True)
            self._linked += 1
            return builder.link(self._jit, f"tilework{self._linked}")


_linker = _Linker()


class Library:
    """An object file, linked into this process for at least as long as this object lives."""

    def __init__(self, code: bytes, *names: str) -> None:
        require_memory(_LINK_BYTES + 4 * len(code), "loading a kernel")
        self.addresses: dict[str, int]
        if sys.platform == "win32":
            file = CoffObject(code)
            self._pages = pages = CodePages(file.size)
            pages.fill(file.image(pages.address, symbol_address), file.writable_from)
            self.addresses = {name: pages.address + file.offset_of(name) for name in names}
        else:
            builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in names:
                builder.export_symbol(name)
            self._tracker = _linker.link(builder)
            self.addresses = {name: self._tracker[name] for name in names}
