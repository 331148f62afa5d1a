"""Activation functions."""

from tilework.core import dtypes
from tilework.core.errors import supported
from tilework.graph.builder import Tensor, where
from tilework.importer.operators.arithmetic import log1p
from tilework.importer.registry import MICROSOFT, operator


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return x.clip(low=0)


@operator("Clip", widens=True)
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    low, high = (bound.reshape(()) if isinstance(bound, Tensor) else bound for bound in (min, max))
    return x.clip(low, high)


@operator("LeakyRelu", widens=True)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@operator("PRelu", widens=True)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * slope, x)


@operator("ThresholdedRelu", widens=True)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


@operator("Elu", widens=True)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, (x.exp() - 1) * alpha, x)


@operator("Selu", widens=True)
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@operator("Celu", widens=True)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, ((x / alpha).exp() - 1) * alpha, x)


@operator("HardSigmoid", widens=True)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * x + beta).clip(0, 1)


@operator("HardSwish", widens=True)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish", widens=True)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * (x * alpha).apply("sigmoid")


@operator("Softplus", widens=True)
def softplus(x: Tensor) -> Tensor:
    return relu(x) + log1p((-abs(x)).exp())


@operator("Softsign", widens=True)
def softsign(x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@operator("Mish", widens=True)
def mish(x: Tensor) -> Tensor:
    return x * softplus(x).apply("tanh")


@operator("Shrink", widens=True)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if dtypes.is_float(x.dtype) else x.cast(dtypes.float64)
    return where(real < -lambd, real + bias, where(real > lambd, real - bias, 0)).cast(x.dtype)


@operator("Gelu", widens=True)
@operator("Gelu", domain=MICROSOFT, widens=True)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    supported("approximate", approximate, "none", "tanh")
    return x.apply("gelu") if approximate == "none" else x.gelu_tanh()
