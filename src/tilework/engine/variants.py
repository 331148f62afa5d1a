"""A plan serves the sizes that meet its assumptions. Other sizes get another plan, which fixes as little as it can."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from tilework.core.errors import ModelError

Dimensions = dict[str, int]
REMEMBERED_SHAPES = 1024
_REMEMBERED_VARIANTS = 8


class Bindable(Protocol):
    def bind(self, dimensions: Dimensions) -> Any:
        """None if these sizes break an assumption."""

    def guessed_wrong(self, dimensions: Dimensions) -> bool: ...


P = TypeVar("P", bound=Bindable)


class Variants(Generic[P]):
    """`build` takes the dimensions to fix, and an example of the rest. `forget` is called when plans are dropped."""

    def __init__(self, build: Callable[[Dimensions, Dimensions], P], forget: Callable[[], None]) -> None:
        self._build, self._forget = build, forget
        self._plans: dict[tuple[tuple[tuple[str, int], ...], ...], P] = {}

    @property
    def plans(self) -> list[P]:
        return list(self._plans.values())

    def general(self) -> P:
        return self._variant({}, {})

    def bind(self, dimensions: Dimensions) -> tuple[P, Any]:
        """A wrong guess is made again. Otherwise a 0 or a 1 is usually to blame, as in broadcasting."""
        for (fixed, _), plan in list(self._plans.items()):
            if all(dimensions[name] == size for name, size in fixed) and (binding := plan.bind(dimensions)):
                return plan, binding
        example: Dimensions = {}
        for sizes in ({}, {name: size for name, size in dimensions.items() if size <= 1}, dimensions):
            try:
                plan = self._variant(sizes, example)
                if not example and plan.guessed_wrong(dimensions):
                    plan = self._variant(sizes, example := dimensions)
            except ModelError:
                if sizes == dimensions:
                    raise
                continue
            if binding := plan.bind(dimensions):
                return plan, binding
        raise AssertionError("a plan with every dimension fixed assumes nothing")

    def _variant(self, fixed: Dimensions, example: Dimensions) -> P:
        key = tuple(fixed.items()), tuple(example.items())
        if (plan := self._plans.get(key)) is None:
            plan = self._build(fixed, example)
            if len(self._plans) > _REMEMBERED_VARIANTS:
                self._plans = {each: kept for each, kept in self._plans.items() if each == ((), ())}
                self._forget()
            self._plans[key] = plan
        return plan
