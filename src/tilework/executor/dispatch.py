"""Routes each request to the plan that serves its input shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilework.core.errors import InputError, ModelError
from tilework.core.options import States
from tilework.executor.contexts import Trimmer
from tilework.executor.executable import Bound, Executable, Into
from tilework.executor.feeds import UnknownInput, ordered_arrays
from tilework.executor.signature import Shapes, TensorInfo, bind_dimensions, disagreement, redeclared
from tilework.executor.variants import REMEMBERED_SHAPES, Dimensions, Variants
from tilework.runtime.backend import Backend, Listener, hook
from tilework.system.bounded_cache import BoundedCache
from tilework.system.forks import Lock

_REMEMBERED_DECLARATIONS = 4


Build = Callable[[Dimensions, Dimensions], Executable]  # takes the dimensions to fix, and example sizes for the rest


class Dispatcher:
    """Finds or builds the plan for each request, and caches it by input shapes. It owns all of a model's memory.

    `redeclaring` builds the same model with other declared input shapes, which must serve the given sizes. `overriding`
    returns a dispatcher for the same model with the named initializers as inputs, or None if the model has no such
    initializers. `updating` returns one that updates inputs in place, or None if there can be none.
    """

    def __init__(
        self,
        backend: Backend,
        trimmer: Trimmer,
        build: Build,
        redeclaring: Callable[[Sequence[TensorInfo], Dimensions], Build],
        overriding: Callable[[frozenset[str]], "Dispatcher | None"] | None = None,
        updating: Callable[[States], "Dispatcher | None"] | None = None,
    ) -> None:
        self.backend, self._updating = backend, updating
        self._resident, self._overriding, self._building = backend.resident, overriding, Lock()
        self._bound: BoundedCache[tuple[Any, ...], tuple[Executable, Bound]] = BoundedCache(REMEMBERED_SHAPES)
        self._count_request = trimmer.count_request
        self._redeclaring = redeclaring
        self._redeclared: BoundedCache[tuple[TensorInfo, ...], Variants[Executable]] = BoundedCache(
            _REMEMBERED_DECLARATIONS, self._bound.clear
        )
        self._needless_axes: set[Shapes] = set()  # shapes given to the scalars, which the graph takes only as scalars
        self.variants = Variants(build, self._bound.clear)
        self.general = self.variants.general()
        self.inputs, self.outputs = tuple(self.general.inputs), tuple(self.general.outputs)
        self._plans = [self.general]  # all of them, in the order that `_find_plan` tries them

    def accept(
        self, feeds: Mapping[str, Any], resident: Callable[[object], Any] | None = None
    ) -> tuple["Dispatcher", list[Any]]:
        """Check and convert a request's feeds. Returns the dispatcher that takes them, and the arrays for its `run`.

        That is another dispatcher if the feeds override initializers.
        """
        try:
            return self, ordered_arrays(self.inputs, feeds, resident or self._resident)
        except UnknownInput:
            others = frozenset(feeds).difference(info.name for info in self.inputs)
            if not (self._overriding and (dispatcher := self._overriding(others))):
                raise
        return dispatcher.accept(feeds, resident)

    def run_feeds(self, feeds: object, into: Into = None) -> dict[str, Any] | None:
        """Run a request on the first plan whose driver takes its feeds as they are, or return None."""
        for plan in self._plans:
            if (results := plan.run_feeds(feeds, into)) is not None:
                self._count_request()
                return results
        return self._run_watched(listener, feeds) if (listener := hook.listener) and into is None else None

    def _run_watched(self, listener: Listener, feeds: Any) -> dict[str, Any] | None:
        """Run on a driver under a listener, if these shapes are known. The interpreter would slow a small model."""
        try:
            known = self._bound.get(tuple([feeds[info.name].shape for info in self.inputs]))
        except (AttributeError, LookupError, TypeError):
            return None
        if not known or (results := known[0].run_watched(listener, known[1], feeds)) is None:
            return None
        self._count_request()
        listener.model_run(self)
        return results

    def run_into(self, feeds: Mapping[str, Any], into: Mapping[str, Any], states: States = ()) -> dict[str, Any]:
        """Run a request whose caller has buffers for its outputs. Arrays on a GPU are used where they lie.

        `into` names the outputs that stay on the device, each with a dense array there that overlaps no input and no
        other, or with None. The run writes the output in that array if it fits and the plan allows, and otherwise
        returns a new one. Each of `states` pairs an output with an input that nothing else overlaps, and that the run
        may overwrite with it. If it has, that output is None or left out.

        A run that runs out of memory is not tried again, since it may have changed a state.
        """
        backend, first = self.backend, (states and self._updating and self._updating(states)) or self
        if (results := first.run_feeds(feeds, into)) is not None:
            return results
        dispatcher, arrays = first.accept(feeds, lambda x: x if backend.holds(x) else backend.resident(x))
        given = {info.name: x for info, x in zip(dispatcher.inputs, arrays, strict=True)}
        if not all(given[name] is feeds[name] for _, name in states):  # the update would go to a converted copy
            return self.run_into(feeds, into)
        return dispatcher.run(arrays, into)

    def run(self, arrays: Sequence[Any], into: Into = None) -> dict[str, Any]:
        """Run a request that `accept` has converted."""
        if self.general.loaded.driven:
            feeds = {info.name: x for info, x in zip(self.inputs, arrays, strict=True)}
            if (results := self.run_feeds(feeds, into)) is not None:
                return results
        self._count_request()
        executable, bound = self.plan_for(arrays)
        if listener := hook.listener:
            listener.model_run(self)
        outputs = executable.run(bound, arrays, into)
        return {info.name: x for info, x in zip(executable.outputs, outputs, strict=True)}

    def plan_for(self, arrays: Sequence[Any]) -> tuple[Executable, Bound]:
        """Find or compile the plan for a request that `accept` has converted, and bind its sizes."""
        shapes = tuple([getattr(x, "shape", None) for x in arrays])
        return self._bound.get(shapes) or self._bind(shapes)

    def _bind(self, shapes: tuple[Any, ...]) -> tuple[Executable, Bound]:
        """Bind shapes that are not in the cache to a plan, which may have to be compiled."""
        try:
            with self._building:  # so that threads that need the same new plan make it once
                try:
                    self._bound.put(shapes, bound := self._find_plan(shapes))
                finally:
                    families = [self.variants, *(variants for _, variants in self._redeclared.items())]
                    self._plans = [plan for variants in families for plan in variants.plans]
        except ModelError as error:
            pairs = zip(self.inputs, shapes, strict=True)
            given = ", ".join(f"{info.name!r} of shape {shape}" for info, shape in pairs)
            hint = f"\nhint: {difference}" if (difference := disagreement(self.inputs, shapes)) else ""
            raise InputError(f"the model cannot take {given}: {error}{hint}") from None
        return bound

    def _find_plan(self, shapes: Shapes) -> tuple[Executable, Bound]:
        """Find a plan for these shapes, also where they depart from the declared ones as `disagreement` describes."""
        dimensions = bind_dimensions(self.inputs, shapes)
        if not disagreement(self.inputs, shapes):
            return self.variants.bind(dimensions)
        pairs = list(zip(self.inputs, shapes, strict=True))
        scalar_shapes = tuple(shape for info, shape in pairs if info.shape == ())
        if scalar_shapes not in self._needless_axes:
            try:
                return self._bind_redeclared(shapes)
            except ModelError:
                if not any(scalar_shapes):
                    raise
        found = self._find_plan(tuple(() if info.shape == () else shape for info, shape in pairs))
        self._needless_axes.add(scalar_shapes)
        return found

    def _bind_redeclared(self, shapes: Shapes) -> tuple[Executable, Bound]:
        """Bind shapes that disagree with the declared ones, to a plan whose declarations they fit."""
        known = self._redeclared.items()
        for inputs, variants in known:
            if not disagreement(inputs, shapes):
                return variants.bind(bind_dimensions(inputs, shapes))
        # Names that have been told apart stay apart, so that sizes which happen to be equal add no plans.
        latest = zip(self.inputs, known[-1][0] if known else self.inputs, strict=True)
        inputs = redeclared([declared if declared.shape == () else last for declared, last in latest], shapes)
        dimensions = bind_dimensions(inputs, shapes)
        self._redeclared.put(inputs, variants := Variants(self._redeclaring(inputs, dimensions), self._bound.clear))
        return variants.bind(dimensions)
