"""Labels each launch for the profiler: the ONNX nodes that it computes, and the operator and module it counts for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilework.compiler.expressions import merged_origins
from tilework.compiler.scheduling import Launch
from tilework.graph import nodes
from tilework.graph.graph import SourceNode
from tilework.runtime.backend import Label

_PATTERNS = nodes.Attention, nodes.Normalize  # the first node of one, such as a ReduceMean, says nothing of the whole
_CONVERSIONS = {"Cast", "CastLike", "DequantizeLinear", "Identity", "QuantizeLinear"}


def label_launches(launches: Sequence[Launch], sources: Mapping[str, SourceNode]) -> list[Label]:
    """Label the launches of one graph. Each lists its main node first: the first that is more than a conversion.

    A rewrite can leave a remnant of one node in another's launch, as when a convolution's zero point moves into the
    epilogue before it. So a node that has a kernel is listed elsewhere only by a launch that serves no other node. Nor
    does a launch list the main node of a later one, or the conversions that go with that node.
    """
    conversions = {name for name, source in sources.items() if source.operator in _CONVERSIONS}
    with_kernels = {name for launch in launches if launch.choice for name in launch.choice.node.origin}
    later_mains: set[str] = set()
    companions: dict[str, set[str]] = defaultdict(set)  # the conversions beside a node in later launches
    labels = []
    for launch in reversed(launches):
        node = launch.choice.node if launch.choice else None
        own = node.origin if node else ()
        names = tuple(name for name in launch.origin if name in own or name not in with_kernels) or launch.origin[:1]
        main = [name for name in own or names if name not in conversions][:1]
        others = later_mains.intersection(launch.origin).difference(main)
        remnants = others.union(*(companions[name] for name in others)).difference(own[:1])
        names = merged_origins(main, [name for name in names if name not in remnants]) or names[:1]
        later_mains.update(main)
        for name in with_kernels.intersection(launch.origin).union(main):
            companions[name].update(conversions.intersection(names))
        labels.append(_label(launch, names, sources))
    return labels[::-1]


def _label(launch: Launch, names: tuple[str, ...], sources: Mapping[str, SourceNode]) -> Label:
    node, source = launch.choice.node if launch.choice else None, sources.get(names[0]) if names else None
    if source and not (isinstance(node, _PATTERNS) and len(node.origin) > 1):
        operator = source.operator
    else:
        operator = type(node).__name__ if node else "Elementwise"
    return Label(launch.name, names, operator, source.module if source else "")
