"""Small, untrained networks of families that no benchmark has, as PyTorch exports them, at several shapes."""

import io

import numpy as np
import pytest
import torch
import transformers

import tilework as tw
from small_models import sample
from tilework.graph.distance import distance

WIDTHS = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 80}
WORDS = WIDTHS | {"vocab_size": 300, "pad_token_id": 0, "initializer_range": 0.15, "use_cache": False}


def tokens(batch, length):
    mask = np.ones((batch, length), np.int64)
    mask[1:, 2 * length // 3 + 1 :] = 0
    return {"input_ids": np.random.default_rng(length).integers(3, 290, mask.shape), "attention_mask": mask}


# The feeds to try, and the axes that vary among them
TEXT = [tokens(2, 13), tokens(1, 1), tokens(3, 70)], [0, 1]
IMAGES = [{"pixel_values": sample(shape)} for shape in [(2, 3, 64, 96), (1, 3, 97, 131)]], [0, 2, 3]
SOUNDS = [{"input_values": sample(shape)} for shape in [(2, 4000), (1, 9001)]], [0, 1]
FAMILIES = {
    "llama": (TEXT, WORDS | {"num_key_value_heads": 2}),
    "deberta-v2": (TEXT, WORDS | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "convnextv2": (IMAGES, {"depths": [1] * 4, "hidden_sizes": [24, 40, 72, 136]}),
    "segformer": (IMAGES, {"depths": [1] * 4}),
    "wavlm": (SOUNDS, WIDTHS | {"conv_dim": [24] * 7, "num_conv_pos_embedding_groups": 4}),
}


class FirstResult(torch.nn.Module):
    def __init__(self, network, names):
        super().__init__()
        self.network, self.names = network, names

    def forward(self, *inputs):
        return self.network(**dict(zip(self.names, inputs, strict=True)))[0]


@pytest.mark.filterwarnings("ignore")  # the exporter's, about tracing
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_it_agrees_with_pytorch(family):
    (requests, axes), options = FAMILIES[family]
    torch.manual_seed(0)
    network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **options))
    names, saved = list(requests[0]), io.BytesIO()
    module, varying = FirstResult(network, names).eval(), {name: {at: f"size{at}" for at in axes} for name in names}
    tensors = [tuple(map(torch.from_numpy, feeds.values())) for feeds in requests]
    torch.onnx.export(module, tensors[0], saved, input_names=names, dynamic_axes=varying, dynamo=False)
    model = tw.compile(saved.getvalue())
    for feeds, inputs in zip(requests, tensors, strict=True):
        (result,), expected = model.run(feeds).values(), module(*inputs).numpy()
        assert result.shape == expected.shape
        assert distance(result, expected) < 1e-5
