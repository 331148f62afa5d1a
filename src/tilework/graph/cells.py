"""One time step of an RNN, GRU or LSTM. The same code runs on NumPy arrays and on a kernel's tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Apply = Callable[..., Any]  # takes the name of one of `scalar.OPS`, and its operands


def _softplus(f: Apply, x: Any) -> Any:
    return f("maximum", x, 0.0) + f("log", 1.0 + f("exp", -abs(x)))


# Each is a function of (apply, x, alpha, beta), followed by the defaults of the parameters that it takes.
ACTIVATIONS: dict[str, tuple[Callable[[Apply, Any, float, float], Any], tuple[float, ...]]] = {
    "relu": (lambda f, x, a, b: f("maximum", x, 0.0), ()),
    "tanh": (lambda f, x, a, b: f("tanh", x), ()),
    "sigmoid": (lambda f, x, a, b: f("sigmoid", x), ()),
    "affine": (lambda f, x, a, b: a * x + b, (1.0, 0.0)),
    "leakyrelu": (lambda f, x, a, b: f("where", x < 0.0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda f, x, a, b: f("where", x > a, x, 0.0), (1.0,)),
    "scaledtanh": (lambda f, x, a, b: a * f("tanh", b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda f, x, a, b: f("minimum", f("maximum", a * x + b, 0.0), 1.0), (0.2, 0.5)),
    "elu": (lambda f, x, a, b: f("where", x < 0.0, a * (f("exp", x) - 1.0), x), (1.0,)),
    "softsign": (lambda f, x, a, b: x / (1.0 + abs(x)), ()),
    "softplus": (lambda f, x, a, b: _softplus(f, x), ()),
}


class Activation(NamedTuple):
    """An entry of `ACTIVATIONS`, with its parameters."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0


@dataclass(frozen=True)
class Cell:
    """The kind and options of a recurrent layer, and the arithmetic of one of its steps.

    Gates are in ONNX's order. `extra` holds an LSTM's peepholes, or the recurrent bias of a GRU's last gate.
    """

    kind: Literal["RNN", "GRU", "LSTM"]
    activations: tuple[Activation, ...]
    clip: float | None = None
    resets_first: bool = False  # a GRU's last gate multiplies the state after it has been reset
    coupled: bool = False  # an LSTM's forget gate is 1 minus its input gate

    def reset(self, f: Apply, x: Any, product: Any) -> Any:
        """A GRU's reset gate, from that gate's input projection `x` and its `product` with the state."""
        return self._gate(f, 0, x + product)

    def step(self, f: Apply, x: Sequence[Any], products: Sequence[Any], extra: Sequence[Any], states: Any) -> list[Any]:
        """Compute the new states. For each gate, `x` has the input's projection and `products` the state's."""
        if self.kind == "RNN":
            return [self._gate(f, 0, x[0] + products[0])]
        if self.kind == "GRU":
            update, recurrent = self._gate(f, 0, x[0] + products[0]), products[2] + extra[0]
            if not self.resets_first:
                recurrent = recurrent * self.reset(f, x[1], products[1])
            return [(1.0 - update) * self._gate(f, 1, x[2] + recurrent) + update * states[0]]

        def gate(number: int, memory: Any) -> Any:
            total = x[number] + products[number]
            return self._gate(f, 0, total + extra[number] * memory if extra else total)

        input_gate = gate(0, states[1])
        forget_gate = 1.0 - input_gate if self.coupled else gate(2, states[1])
        memory = forget_gate * states[1] + input_gate * self._gate(f, 1, x[3] + products[3])
        return [gate(1, memory) * self._activate(f, 2, memory), memory]

    def _gate(self, f: Apply, number: int, x: Any) -> Any:
        """Clip a gate's sum if the cell asks for it, and apply the activation at position `number`."""
        return self._activate(
            f, number, x if self.clip is None else f("minimum", f("maximum", x, -self.clip), self.clip)
        )

    def _activate(self, f: Apply, number: int, x: Any) -> Any:
        name, alpha, beta = self.activations[number]
        return ACTIVATIONS[name][0](f, x, alpha, beta)
