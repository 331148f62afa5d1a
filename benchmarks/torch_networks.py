"""ResNet-50 and MiniLM in plain PyTorch, with seeded weights.

They need no download, and nothing in them waits for the device, so a CUDA graph can capture them.
"""

import torch
from torch import nn
from torch.nn import functional

Example = tuple[nn.Module, list[torch.Tensor]]


def _conv(channels: int, filters: int, taps: int, stride: int = 1, gain: float = 2.0) -> nn.Conv2d:
    """Its batch norm counts as folded in, so that PyTorch does not pay for one either."""
    layer = nn.Conv2d(channels, filters, taps, stride, taps // 2)
    nn.init.normal_(layer.weight, std=(gain / (channels * taps**2)) ** 0.5)
    return layer


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        narrow = [_conv(channels, width, 1), nn.ReLU(), _conv(width, width, 3, stride), nn.ReLU()]
        self.branch = nn.Sequential(*narrow, _conv(width, 4 * width, 1, gain=0.25))
        self.shortcut = nn.Identity() if channels == 4 * width else _conv(channels, 4 * width, 1, stride, gain=1.0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.branch(x) + self.shortcut(x))


def resnet50(batch: int, tiny: bool) -> Example:
    channels, depths, size = (8, (1, 1), 16) if tiny else (64, (3, 4, 6, 3), 224)
    widths, layers = [channels << stage for stage in range(len(depths))], [_conv(3, channels, 7, 2), nn.ReLU()]
    layers.append(nn.MaxPool2d(3, 2, 1))
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        for block in range(depth):
            layers.append(Bottleneck(channels, width, 2 if stage and not block else 1))
            channels = 4 * width
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]
    return nn.Sequential(*layers), [torch.randn(batch, 3, size, size)]


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        split = [each(x).unflatten(2, (self.heads, -1)).transpose(1, 2) for each in (self.query, self.key, self.value)]
        attended = functional.scaled_dot_product_attention(*split, attn_mask=bias)
        x = self.first_norm(x + self.mix(attended.transpose(1, 2).flatten(2)))
        return self.second_norm(x + self.feed_forward(x))


class Encoder(nn.Module):
    def __init__(self, words: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.words, self.kinds = nn.Embedding(words, width), nn.Embedding(2, width)
        self.places, self.norm = nn.Parameter(torch.randn(512, width)), nn.LayerNorm(width)
        self.layers = nn.ModuleList(EncoderLayer(width, heads) for _ in range(layers))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, kinds: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.words(ids) + self.kinds(kinds) + self.places[: ids.shape[1]])
        bias = (1 - mask[:, None, None, :]).to(x.dtype) * -1e4
        for layer in self.layers:
            x = layer(x, bias)
        return x


def minilm(batch: int, tiny: bool) -> Example:
    words, width, heads, layers, length = (100, 32, 2, 1, 16) if tiny else (30522, 384, 12, 6, 128)
    ids = torch.randint(words, (batch, length))
    return Encoder(words, width, heads, layers), [ids, torch.ones_like(ids), torch.zeros_like(ids)]


NETWORKS = {"ResNet-50": resnet50, "MiniLM": minilm}
