"""Runs operators of Triton libraries beside PyTorch's, and prints the errors of results and gradients as JSON."""

import json
import sys

import torch
import torch.nn.functional as F

import tilework.compat.triton

ROWS, WIDTH = 6, 50
MATRIX, VECTOR = (ROWS, WIDTH), (WIDTH,)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def recurrence(q, k, v, gate):
    state, outputs = 0, []
    for t in range(q.shape[1]):
        state = state * F.logsigmoid(gate[:, t, ..., None]).exp() + k[:, t, ..., None] * v[:, t, :, None]
        outputs.append((q[:, t, ..., None] * state).sum(-2) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1)


def cases():
    """For each name: the library's function, PyTorch's, and the shapes of their arguments."""
    from fla.ops.gla import fused_recurrent_gla
    from liger_kernel import ops

    labels = torch.tensor([3, 49, -100, 0, 7, 7])
    target = torch.rand(MATRIX).softmax(-1)
    angles = torch.rand(1, 5, 8).repeat(1, 1, 2)
    cos, sin = (x.bfloat16().float() for x in (angles.cos(), angles.sin()))
    return {
        "rms_norm": (
            lambda x, w: ops.LigerRMSNormFunction.apply(x, w, 1e-6),
            lambda x, w: F.rms_norm(x, VECTOR, w, 1e-6),
            [MATRIX, VECTOR],
        ),
        "layer_norm": (
            lambda x, w, b: ops.LigerLayerNormFunction.apply(x, w, b, 1e-6),
            lambda x, w, b: F.layer_norm(x, VECTOR, w, b, 1e-6),
            [MATRIX, VECTOR, VECTOR],
        ),
        "swiglu": (ops.LigerSiLUMulFunction.apply, lambda a, b: F.silu(a) * b, [MATRIX] * 2),
        "geglu": (ops.LigerGELUMulFunction.apply, lambda a, b: F.gelu(a, approximate="tanh") * b, [MATRIX] * 2),
        "softmax": (ops.LigerSoftmaxFunction.apply, lambda x: x.softmax(-1), [MATRIX]),
        "cross_entropy": (
            lambda x: ops.LigerCrossEntropyFunction.apply(x, labels, None)[0],
            lambda x: F.cross_entropy(x, labels),
            [MATRIX],
        ),
        "kl_div": (
            lambda x: ops.LigerKLDivLossFunction.apply(x.log_softmax(-1), target.to(x.dtype)),
            lambda x: F.kl_div(x.log_softmax(-1), target.to(x.dtype), reduction="batchmean"),
            [MATRIX],
        ),
        "tvd": (
            lambda x: ops.LigerTVDLossFunction.apply(x, target.to(x.dtype)),
            lambda x: (x - target).abs().sum() / 2 / ROWS,
            [MATRIX],
        ),
        "fused_add_rms_norm": (
            lambda x, y, w: torch.cat(ops.LigerFusedAddRMSNormFunction.apply(x, y, w, 1e-6)),
            lambda x, y, w: torch.cat([F.rms_norm(x + y, VECTOR, w, 1e-6), x + y]),
            [MATRIX, MATRIX, VECTOR],
        ),
        "rope": (
            lambda q, k: torch.cat(ops.LigerRopeFunction.apply(q, k, cos.to(q.dtype), sin.to(q.dtype)), 1),
            lambda q, k: rotated(torch.cat([q, k], 1), cos, sin),
            [(2, 4, 5, 16), (2, 2, 5, 16)],
        ),
        "gated_linear_attention": (
            lambda q, k, v, gate: fused_recurrent_gla(q, k, v, gk=F.logsigmoid(gate))[0],
            recurrence,
            [(1, 9, 2, 16)] * 4,
        ),
    }


def result_and_gradients(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    result = function(*(x.clone() for x in leaves))  # some operators work in place
    kept = result.detach().clone()
    result.backward((torch.arange(result.numel()) % 7 / 4 - 0.5).reshape(result.shape).to(result.dtype))
    return [kept, *(x.grad for x in leaves)]


def main():
    tilework.compat.triton.install()
    torch.manual_seed(0)
    errors = {}
    for name, (theirs, reference, shapes) in cases().items():
        for dtype in ("float32", "bfloat16"):
            inputs = [torch.randn(shape).to(getattr(torch, dtype)) for shape in shapes]
            found = result_and_gradients(theirs, inputs)
            expected = result_and_gradients(reference, [x.double() for x in inputs])
            pairs = zip(found, expected, strict=True)
            errors[f"{name} {dtype}"] = [float((a - b).abs().max() / b.abs().max()) for a, b in pairs]
            print(name, dtype, errors[f"{name} {dtype}"], file=sys.stderr)
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
