"""Runs one of `torch.compile`'s graphs, with a model that has the weights of this very call.

Dynamo passes the weights as arguments, and uses one graph for all modules of the same kind. Tilework is fast because it
packs weights at compile time. So each set of weights gets its own model, and every call checks their checksums.
"""

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import torch

from tilework.api.compile import compile
from tilework.api.torch_export import source_of
from tilework.compat.pytorch.checksums import Checksums
from tilework.compat.pytorch.graph_export import ExportedGraph
from tilework.compat.pytorch.tensors import byte_length, to_array
from tilework.executor.model import Model
from tilework.system.forks import Lock
from tilework.system.logs import logger

MOST_WEIGHT_SETS = 64  # that one graph compiles in; later ones are fed as inputs
CHANGES_BEFORE_FEEDING = 2  # a weight that has changed this often is taken to go on changing


@dataclass(frozen=True)
class _Frozen:
    """A model with some weights compiled in. Weights go by their place among the graph's arguments."""

    model: Model
    feeds: dict[int, str]
    weights: list[int]


class _Watched:
    """The memory of some weights, which it does not keep alive. Dynamo guards their types, shapes and strides."""

    def __init__(self, arguments: Sequence[Any], weights: list[int], threads: int) -> None:
        tensors = [arguments[at] for at in weights]
        self.addresses = [each.data_ptr() for each in tensors]
        self.checksums = Checksums([(each.data_ptr(), byte_length(each)) for each in tensors], threads)
        # A weak reference to a tensor itself would make `torch.utils.swap_tensors` refuse it.
        self.storages = [weakref.ref(each.untyped_storage()) for each in tensors]


class _WeightSet:
    """The weights of one module, their model, and the checksums that they had when it was compiled."""

    _frozen: _Frozen
    _watched: _Watched
    _parts: list[bytes]  # the checksums of each weight
    _whole: bytes | None  # all of them, which is quicker to compare; None after a weight has moved

    def __init__(self, owner: "CompiledGraph", arguments: Sequence[Any]) -> None:
        self._changes = Counter[int]()
        self._freeze(owner, arguments, list(owner.graph.weights))

    @property
    def is_alive(self) -> bool:
        return all(each() is not None for each in self._watched.storages)

    def current(self, owner: "CompiledGraph", arguments: Sequence[Any]) -> _Frozen:
        """The model for the values that the weights have now, which is compiled again if they have changed."""
        frozen = self._frozen
        if [arguments[at].data_ptr() for at in frozen.weights] != self._watched.addresses:
            self._watched = _Watched(arguments, frozen.weights, owner.threads)
            self._whole = None
        if (whole := self._watched.checksums.read()) != self._whole:
            parts = zip(frozen.weights, self._watched.checksums.by_range(whole), self._parts, strict=True)
            if changed := [at for at, now, before in parts if now != before]:
                changes = self._changes + Counter(changed)
                steady = [at for at in frozen.weights if changes[at] < CHANGES_BEFORE_FEEDING]
                message = "%d of the weights of %s changed, so it is compiled again, with %d fed as inputs"
                logger.info(message, len(changed), owner.graph.subject, len(owner.graph.weights) - len(steady))
                self._freeze(owner, arguments, steady)
                self._changes = changes
            else:
                self._whole = whole
        return self._frozen

    def _freeze(self, owner: "CompiledGraph", arguments: Sequence[Any], weights: list[int]) -> None:
        watched = _Watched(arguments, weights, owner.threads)
        whole = watched.checksums.read()  # first, so that a write during the compile is seen at the next call
        frozen, parts = owner.frozen(arguments, weights), watched.checksums.by_range(whole)
        self._frozen, self._watched, self._parts = frozen, watched, parts
        self._whole = whole


class CompiledGraph:
    """The function that AOTAutograd calls in place of a graph. Any number of threads may call it at once."""

    _boxed_call = True  # it takes the arguments as one list

    def __init__(self, graph: ExportedGraph, options: Mapping[str, Any]) -> None:
        self.graph, self._options = graph, {"threads": torch.get_num_threads(), **options}
        self.threads: int = self._options["threads"]
        names = [each.name for each in graph.model.graph.output] if graph.model else []
        self._outputs = list(zip(graph.outputs, names, strict=True))
        self._sets: dict[tuple[int, ...], _WeightSet] = {}
        self._compiled_sets = 0
        self._unfrozen: _Frozen | None = None
        self._lock = Lock()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        graph = self.graph
        if graph.model is None:
            return list(graph.results(arguments))
        with self._lock:
            frozen = self._model_for(arguments)
        arrays = frozen.model.run({name: to_array(arguments[at]) for at, name in frozen.feeds.items()})
        return list(graph.results(arguments, *(each.of(arrays[name]) for each, name in self._outputs)))

    def _model_for(self, arguments: Sequence[Any]) -> _Frozen:
        # An id may be that of a dead tensor, which is harmless, since the checksums decide.
        key = tuple([id(arguments[at]) for at in self.graph.weights])
        if key not in self._sets:
            self._sets = {known: each for known, each in self._sets.items() if each.is_alive}
            if self._compiled_sets >= MOST_WEIGHT_SETS:
                self._unfrozen = self._unfrozen or self.frozen(arguments, [])
                return self._unfrozen
            self._sets[key] = _WeightSet(self, arguments)
            self._compiled_sets += 1
        return self._sets[key].current(self, arguments)

    def frozen(self, arguments: Sequence[Any], weights: list[int]) -> _Frozen:
        """Compile a model in which these weights are constants, and any others are inputs."""
        graph, model = self.graph, onnx.ModelProto()
        assert graph.model is not None
        model.CopyFrom(graph.model)
        constants = graph.constants | {graph.weights[at]: arguments[at] for at in weights}
        for name, tensor in constants.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(to_array(tensor), name))
        for at in reversed([at for at, each in enumerate(model.graph.input) if each.name in constants]):
            del model.graph.input[at]
        feeds = graph.feeds | {at: name for at, name in graph.weights.items() if name not in constants}
        source = source_of(model, graph.subject)
        del model  # a copy of the weights
        return _Frozen(compile(source, **self._options), feeds, weights)
