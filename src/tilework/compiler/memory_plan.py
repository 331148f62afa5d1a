"""The memory plan: by liveness analysis, temporaries whose lives do not overlap share a slot of one arena.

Slots are assigned once, and only their sizes depend on the shape, so the plan is valid for every shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilework.compiler.expressions import Storage
from tilework.compiler.packing import ALIGNMENT
from tilework.core.symbolic import round_up, typical
from tilework.runtime.size_program import SizeProgram

# Slots are often equal in size and a multiple of 4 KB. A gap keeps a launch's loads and stores on different cache sets.
_GAP = 5 * ALIGNMENT


@dataclass(frozen=True)
class MemoryPlan:
    """The assignment of temporaries to the slots of the arena."""

    slots: list[list[Storage]]  # in the arena's order, each with the storages that take turns in it

    def offsets(self, size_program: SizeProgram) -> tuple[dict[Storage, int], int]:
        """Each storage's offset in the arena, and the arena's size, as instructions that are added to the program."""
        offsets, end = {}, size_program.size(0)
        for members in self.slots:
            largest = size_program.size(0)
            for size in dict.fromkeys(storage.size for storage in members):
                largest = size_program.apply("max", largest, size_program.size(round_up(size, ALIGNMENT) + _GAP))
            offsets.update(dict.fromkeys(members, end))
            end = size_program.apply("add", end, largest)
        return offsets, end


def plan_memory(uses: Sequence[Sequence[Storage]]) -> MemoryPlan:
    """Assign the slots, given what each launch reads or writes."""
    last_use = {storage: launch for launch, touched in enumerate(uses) for storage in touched}
    slots: list[list[Storage]] = []
    sizes: list[int] = []
    slot_of: dict[Storage, int] = {}
    free: list[int] = []
    for launch, touched in enumerate(uses):
        temporaries = [storage for storage in dict.fromkeys(touched) if storage.kind == "temporary"]
        for storage in temporaries:
            if storage not in slot_of:
                needed = typical(storage.size)
                # The slot freed last is the likeliest to be in cache. If none is large enough, the largest grows.
                slot = max(reversed(free), key=lambda each: min(sizes[each], needed), default=len(slots))
                if free:
                    free.remove(slot)
                else:
                    slots.append([])
                    sizes.append(0)
                slots[slot].append(storage)
                slot_of[storage], sizes[slot] = slot, max(sizes[slot], needed)
        free += [slot_of[storage] for storage in temporaries if last_use[storage] == launch]
    slots += [[storage] for storage in last_use if storage.kind == "sizes"]  # written before the first launch
    return MemoryPlan(slots)
