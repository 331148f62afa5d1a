"""The plans of one model: a general one, and variants that are specialized for sizes which fail its shape guards."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from tilework.core.errors import ModelError
from tilework.system.bounded_cache import BoundedCache

Dimensions = dict[str, int]  # the size of each named dimension
_Key = tuple[tuple[tuple[str, int], ...], ...]  # the fixed sizes, and the example sizes
REMEMBERED_SHAPES = 1024
_REMEMBERED_VARIANTS = 8


class Bindable(Protocol):
    """A plan, or anything else that has shape guards."""

    def bind(self, dimensions: Dimensions) -> Any:
        """Bind sizes to the plan. Returns None if they fail a shape guard."""

    def speculation_fails(self, dimensions: Dimensions) -> bool:
        """Whether these sizes fail a speculative guard: one that another choice of example sizes would change."""


P = TypeVar("P", bound=Bindable)


class Variants(Generic[P]):
    """Finds or builds the plan for given sizes, and fixes as few dimensions in it as it can.

    `build` takes the dimensions to fix, and example sizes for the rest. Only the latest variants are kept. `on_evict`
    is called when one is dropped, so that the owner can drop whatever holds it.
    """

    def __init__(self, build: Callable[[Dimensions, Dimensions], P], on_evict: Callable[[], None]) -> None:
        self._build = build
        self._general: P | None = None  # never evicted
        self._specialized: BoundedCache[_Key, P] = BoundedCache(_REMEMBERED_VARIANTS, on_evict)

    @property
    def plans(self) -> list[P]:
        return [plan for _, plan in self._built()]

    def general(self) -> P:
        """The plan that fixes no dimension."""
        if self._general is None:
            self._general = self._build({}, {})
        return self._general

    def bind(self, dimensions: Dimensions) -> tuple[P, Any]:
        """Return a plan that serves these sizes, with the result of its `bind`.

        If no plan that exists will do, it fixes more and more dimensions: none, then those of size 0 or 1, which
        broadcasting usually makes special, then all. A plan whose speculation fails is built again, with these sizes
        as its example.
        """
        for (fixed, _), plan in self._built():
            if all(dimensions[name] == size for name, size in fixed) and (bound := plan.bind(dimensions)):
                return plan, bound
        example: Dimensions = {}
        for sizes in ({}, {name: size for name, size in dimensions.items() if size <= 1}, dimensions):
            try:
                plan = self._variant(sizes, example)
                if not example and plan.speculation_fails(dimensions):
                    plan = self._variant(sizes, example := dimensions)
            except ModelError:
                if sizes == dimensions:
                    raise
                continue
            if bound := plan.bind(dimensions):
                return plan, bound
        raise AssertionError("a plan with every dimension fixed has no shape guards")

    def _built(self) -> list[tuple[_Key, P]]:
        general: list[tuple[_Key, P]] = [] if self._general is None else [(((), ()), self._general)]
        return general + self._specialized.items()

    def _variant(self, fixed: Dimensions, example: Dimensions) -> P:
        if not fixed and not example:
            return self.general()
        key = tuple(fixed.items()), tuple(example.items())
        if (plan := self._specialized.get(key)) is None:
            self._specialized.put(key, plan := self._build(fixed, example))
        return plan
