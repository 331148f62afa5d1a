#!/usr/bin/env python3
"""Train the network behind `tilework demo`, and write it and its test pictures into the package.

Needs the `models` extra. The pictures are scikit-learn's copy of the test set of "Optical Recognition of
Handwritten Digits" (E. Alpaydin, 1998) in the UCI Machine Learning Repository.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
FOLDER = Path(__file__).resolve().parents[1] / "src" / "tilework" / "cli" / "digits"
SEED = 0
EPOCHS = 30
BATCH = 32
FULL_INK = 16


def network_input(pictures: np.ndarray) -> np.ndarray:
    return pictures[:, None].astype(np.float32) / FULL_INK


def train(pictures: np.ndarray, labels: np.ndarray) -> nn.Sequential:
    torch.manual_seed(SEED)
    torch.set_num_threads(1)  # the order of a sum depends on the number of threads
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    x, y = torch.from_numpy(network_input(pictures)), torch.from_numpy(labels)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(x[batch]), y[batch], label_smoothing=0.05).backward()
            optimizer.step()
        schedule.step()
    return network


def to_onnx(network: nn.Sequential) -> onnx.ModelProto:
    """Written node by node, because torch's exporter records the paths of its source files in the model."""
    operators = {
        nn.Conv2d: ("Conv", {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        nn.ReLU: ("Relu", {}),
        nn.MaxPool2d: ("MaxPool", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        nn.Flatten: ("Flatten", {}),
        nn.Linear: ("Gemm", {"transB": 1}),
    }
    nodes, weights, value = [], [], "pictures"
    for index, layer in enumerate(network):
        operator, attributes = operators[type(layer)]
        name = f"{operator.lower()}{index}"
        own = [numpy_helper.from_array(p.detach().numpy(), f"{name}.{role}") for role, p in layer.named_parameters()]
        result = "scores" if layer is network[-1] else f"{name}.result"
        nodes.append(helper.make_node(operator, [value, *(w.name for w in own)], [result], name, **attributes))
        weights += own
        value = result
    inputs = [helper.make_tensor_value_info("pictures", TensorProto.FLOAT, ["batch", 1, 8, 8])]
    outputs = [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", 10])]
    graph = helper.make_graph(nodes, "digits", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def quantize(source: Path, target: Path, pictures: np.ndarray) -> None:
    """Static QDQ: uint8 activations, int8 weights with a scale per channel."""
    from onnxruntime import quantization as q

    batches = iter([{"pictures": network_input(pictures)}])

    class Pictures(q.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(batches, None)

    types = {"activation_type": q.QuantType.QUInt8, "weight_type": q.QuantType.QInt8}
    q.quantize_static(source, target, Pictures(), per_channel=True, **types)


def main() -> None:
    digits = load_digits()
    pictures, held_out, labels, held_out_labels = train_test_split(
        digits.images.astype(np.uint8), digits.target, test_size=0.2, stratify=digits.target, random_state=SEED
    )
    network = train(pictures, labels)
    onnx.save(to_onnx(network), FOLDER / "float32.onnx")
    quantize(FOLDER / "float32.onnx", FOLDER / "int8.onnx", pictures)
    np.savez_compressed(FOLDER / "held_out.npz", pictures=held_out, labels=held_out_labels.astype(np.uint8))
    predictions = network(torch.from_numpy(network_input(held_out))).argmax(1).numpy()
    print(f"{(predictions == held_out_labels).sum()} of {len(held_out)} held-out pictures right")


if __name__ == "__main__":
    main()
