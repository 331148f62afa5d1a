"""The source and assembly of sampled kernels, kept with a profile so that it can be read anywhere and later."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tilework.profiler.frames import Frame, Line
from tilework.profiler.runs import TableInfo
from tilework.profiler.sources import sources_of
from tilework.system.forks import lazy_imports

if TYPE_CHECKING:
    from tilework.profiler.symbols import KernelCode

_CONTEXT = 8  # instructions on each side of one with samples


@dataclass
class _SampledKernel:
    name: str
    code: KernelCode
    steps: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))  # samples by instruction

    def listing(self) -> dict[str, Any]:
        """The instructions near those with samples, each as its number, offset, text, line and samples.

        `samples` splits those among the `steps`, as pairs of an instruction's number and a count. Older files lack it.
        """
        code, samples = self.code, sum(self.steps.values(), Counter[int]())
        near = {at + step for at in samples for step in range(-_CONTEXT, _CONTEXT + 1)}
        shown = sorted(at for at in near if 0 <= at < len(code.instructions))
        rows = [[at, *code.instructions[at], str(code.line(at) or ""), samples[at]] for at in shown]
        by_step = [sorted(each.items()) for each in self.steps.values()]
        return {"name": self.name, "steps": list(self.steps), "instructions": rows, "samples": by_step}


class Listings:
    """Collects the samples of CPU kernels by instruction."""

    def __init__(self) -> None:
        self._kernels: dict[bytes, _SampledKernel] = {}

    def add_samples(self, launches: TableInfo, launch: int, step: str, offset: int, count: int) -> Line | None:
        """Count samples at an offset in a launch's code, and return the Python line that they belong to."""
        if (code := launches.codes[launch]) not in self._kernels:
            with lazy_imports():
                from tilework.profiler.symbols import KernelCode

            name = launches.labels[launch].kernel
            self._kernels[code] = _SampledKernel(name, KernelCode(name, code, launches.processor.architecture))
        kernel = self._kernels[code]
        if (instruction := kernel.code.blamed(offset)) is None:
            return None
        kernel.steps[step][instruction] += count
        return kernel.code.line(instruction)

    def finish(self, root: Frame) -> dict[str, Any]:
        """Return the source of the sampled functions and the listing of each sampled kernel, ready for JSON."""
        lines = {line for step in root.walk() if step.is_step for line in map(Line.parse, step.children) if line}
        if not lines and not self._kernels:
            return {}
        return {"sources": sources_of(lines), "kernels": [x.listing() for x in self._kernels.values()]}
