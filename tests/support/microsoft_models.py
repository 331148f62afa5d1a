"""A small valid model for every com.microsoft operator, with its inputs."""

import numpy as np
import onnx

from fault_cases import f32, i8, i32, i64, integers, u8
from peer_checks import make
from small_models import sample

SHAPES = {"x": (2, 3, 16), "rows": (3, 16), "w": (16, 16), "w3": (16, 48), "b": [16], "b3": [48], "pair": [2]}
SHAPES |= {"image": (1, 2, 2, 2), "filters": (2, 2, 2, 2), "table": (9, 4), "words": (9, 16), "scores": (1, 2, 3, 3)}
SHAPES |= {"cache": (2, 2, 1, 8), "past": (2, 2, 2, 1, 8), "wide": (2, 1, 1, 16), "scales": (4, 2), "sink": [1]}
SHAPES |= {"angles": (9, 8)}
TENSORS = {name: sample(shape, seed=seed) for seed, (name, shape) in enumerate(SHAPES.items())}
TENSORS |= {f"u{name}": sample(SHAPES[name], np.uint8) for name in ("x", "rows", "image", "words", "b")}
TENSORS |= {f"i{name}": sample(SHAPES[name], np.int8) for name in ("w", "w3", "filters")}
TENSORS |= {
    **{"s": f32(0.05), "t": f32(0.3), "z": u8(120), "iz": i8(0), "sides": f32([0.01]), "zeros": i8([0])},
    **{"ids": i32(integers(0, 3, 2, 3)), "at": i64(integers(0, 1, 2, 3)), "ends": i32([3, 2]), "total": i32(4)},
    **{"codes": sample((4, 2, 4), np.uint8), "points": sample((4, 1), np.uint8), "bytes": sample((4, 16), np.uint8)},
    **{"gates": sample((1, 16, 8), np.int8), "loops": sample((1, 2, 8), np.int8), "shorts": sample((3, 3), np.int16)},
    **{"keep": sample((2, 3, 16), bool), "sums": i32(range(16)), "deep": sample((3, 32)), "groups": i32([0, 1] * 16)},
    "nibbles": sample((4, 2, 8), np.uint8),
}
WINDOW = "strides = [1, 2], pads = [1, 0, 0, 1]"
CALLS = [
    'y = Attention<num_heads = 2, qkv_hidden_sizes = [16, 16, 16]>(x, w3, b3, ends, "", scores)',
    'y, y2 = Attention<num_heads = 2, unidirectional = 1>(x, w3, b3, "", past)',
    "y = BiasAdd(x, b, x)",
    "y = BiasGelu(x, b)",
    "y = BiasSplitGelu(x, b)",
    "y = DequantizeLinear<axis = 2>(ux, b, ub)",
    'y = DynamicQuantizeLSTM<hidden_size = 2>(x, gates, loops, "", "", "", "", "", sides, zeros, sides, zeros)',
    "y = DynamicQuantizeMatMul(x, iw, s, iz, b)",
    "y, y2 = EmbedLayerNormalization(ids, ids, words, words, words, b, b, ids)",
    "y = FastGelu(x, b)",
    f'y = FusedConv<activation = "Clip", activation_params = [0.0, 1.0], {WINDOW}>(image, filters, pair)',
    'y = FusedGemm<activation = "LeakyRelu", activation_alpha = 0.5, transB = 1>(rows, w, b)',
    "y = FusedMatMul<transB = 1, transBatchA = 1, transBatchB = 1>(x, x)",
    "y = GatherBlockQuantized<bits = 4, block_size = 16>(bytes, ids, scales, points)",
    "y = GatherND(x, at)",
    "y = Gelu(x)",
    "y = GemmFastGelu(x, w, b)",
    "y = GridSample(image, image)",
    "y = GroupNorm<groups = 2, activation = 1>(image, pair, pair)",
    "y, y2, y3 = GroupQueryAttention<num_heads = 2, kv_num_heads = 2, local_window_size = 2>"
    "(x, x, x, cache, cache, ends, total)",
    "y, y2, y3 = GroupQueryAttention<num_heads = 1, kv_num_heads = 1, do_rotary = 1>"
    '(x, x, x, wide, wide, ends, total, angles, angles, at, "", sink)',
    "y = MatMulInteger16(shorts, shorts)",
    "y = MatMulIntegerToFloat(ux, iw, s, b, z, iz, b)",
    "y = MatMulNBits<K = 32, N = 4, bits = 2, block_size = 16>(deep, codes, scales, points)",
    "y = MatMulNBits<K = 32, N = 4, bits = 4, block_size = 16>(deep, nibbles, scales, points, groups)",
    "y = MultiHeadAttention<num_heads = 2>(x, x, x, b3, ids, scores)",
    'y, y2, y3 = MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x, "", "", "", cache, cache)',
    f"y = NhwcConv<{WINDOW}>(image, filters, pair)",
    f"y = NhwcMaxPool<kernel_shape = [2, 2], {WINDOW}>(uimage)",
    "y = QAttention<num_heads = 2>(ux, iw3, b3, s, s, ids, z, iz)",
    "y, y2 = QEmbedLayerNormalization(ids, ids, uwords, uwords, uwords, ub, ub, ids, s, s, s, s, s, z, z, z, z, z)",
    "y = QGemm<transB = 1>(urows, s, z, iw, s, iz, sums, t, z)",
    "y = QLinearAdd(ux, s, z, ub, s, z, t, z)",
    f"y = QLinearAveragePool<kernel_shape = [2, 2], {WINDOW}>(uimage, s, z, t, z)",
    "y = QLinearConcat<axis = 1>(t, z, ux, s, z, ux, t, z)",
    f"y = QLinearConv<channels_last = 1, {WINDOW}>(uimage, s, z, ifilters, s, iz, t, z)",
    "y = QLinearGlobalAveragePool<channels_last = 1>(uimage, s, z, t, z)",
    "y = QLinearLeakyRelu<alpha = 0.5>(ux, s, z, t, z)",
    "y = QLinearMul(ux, s, z, ub, s, z, t, z)",
    "y = QLinearReduceMean<axes = [1], keepdims = 0>(ux, s, z, t, z)",
    "y = QLinearSigmoid(ux, s, z, s, z)",
    "y = QLinearSoftmax<axis = 1, opset = 13>(ux, s, z, s, z)",
    "y = QLinearWhere(keep, ux, s, z, ux, t, z, t, z)",
    "y = QuantizeLinear(x, s, z)",
    "y = QuickGelu<alpha = 1.5>(x)",
    "y = RotaryEmbedding<num_heads = 2, rotary_embedding_dim = 8>(x, at, table, table)",
    'y, "", "", y2 = SkipLayerNormalization(x, x, b, b, b)',
    "y = SkipSimplifiedLayerNormalization(x, x, b, b)",
    "y = TransposeMatMul<transA = 1>(x, x)",
    "y = Trilu<upper = 0>(x)",
]


def microsoft_model(call: str) -> tuple[onnx.ModelProto, dict]:
    """Every operand is an input of its own, so that a change to one leaves the others alone."""
    model = make(call.replace(" = ", " = com.microsoft.", 1), {}, {}, 17)
    (node,), feeds = model.graph.node, {}
    for position, name in enumerate(node.input):
        if name:
            node.input[position] = f"{name}_{position}"
            feeds[node.input[position]] = TENSORS[name]
    model.graph.input.extend(make("", feeds, {}, 17).graph.input)
    return model, feeds
