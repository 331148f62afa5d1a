"""The memory plan: temporaries whose lives do not overlap share a slot of one arena.

Slots are assigned once, and only their sizes depend on the shape, so the plan is valid for every binding.
"""

from collections.abc import Sequence

from tilework.core.symbolic import round_up
from tilework.engine.arithmetic import Arithmetic
from tilework.engine.formulas import Storage
from tilework.engine.layouts import typical

ALIGNMENT = 64
# Slots are often equal in size and a multiple of 4 KB. A gap keeps a step's loads and stores on different cache sets.
_GAP = 5 * ALIGNMENT


def plan_memory(uses: Sequence[Sequence[Storage]], arithmetic: Arithmetic) -> tuple[dict[Storage, int], int]:
    """`uses` lists what each step touches. Gives each temporary's offset, and the arena's size, as instructions."""
    last_use = {storage: step for step, touched in enumerate(uses) for storage in touched}
    slots: list[list[Storage]] = []
    sizes: list[int] = []
    slot_of: dict[Storage, int] = {}
    free: list[int] = []
    for step, touched in enumerate(uses):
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
        free += [slot_of[storage] for storage in temporaries if last_use[storage] == step]
    slots += [[storage] for storage in last_use if storage.kind == "sizes"]  # written before the first step

    offsets, end = {}, arithmetic.size(0)
    for members in slots:
        largest = arithmetic.size(0)
        for size in dict.fromkeys(storage.size for storage in members):
            largest = arithmetic.apply("max", largest, arithmetic.size(round_up(size, ALIGNMENT) + _GAP))
        offsets.update(dict.fromkeys(members, end))
        end = arithmetic.apply("add", end, largest)
    return offsets, end
