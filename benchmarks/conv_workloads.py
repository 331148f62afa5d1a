"""The int8 convolution shapes in conv_int8_workloads.csv, from Apache TVM's test tables, and data for them."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Workload:
    group: str
    batch: int
    in_channels: int
    size: int
    out_channels: int
    kernel: int
    stride: int
    padding: str
    dilation: int
    groups: int

    def __str__(self) -> str:
        window = f"k{self.kernel} s{self.stride} p{self.padding.replace(' ', ',')} d{self.dilation} g{self.groups}"
        return f"{self.group} {self.batch}x{self.in_channels}x{self.size} to {self.out_channels} {window}"

    @property
    def options(self) -> dict[str, Any]:
        padding = self.padding if self.padding.isalpha() else tuple(map(int, self.padding.split()))
        return {"stride": self.stride, "padding": padding, "dilation": self.dilation, "groups": self.groups}

    @property
    def pads(self) -> list[int]:
        """Top, left, bottom and right."""
        if self.padding == "SAME":
            span = (self.kernel - 1) * self.dilation + 1
            total = max(0, span - (self.size % self.stride or self.stride))
            return [total // 2] * 2 + [total - total // 2] * 2
        return [0] * 4 if self.padding == "VALID" else (list(map(int, self.padding.split())) * 4)[:4]

    @property
    def products(self) -> int:
        """Roughly, since it takes the padding to keep the size."""
        return self.batch * (self.size // self.stride) ** 2 * int(np.prod(self.kernel_shape))

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return self.out_channels, self.in_channels // self.groups, self.kernel, self.kernel

    @property
    def channels(self) -> tuple[int, int]:
        return self.in_channels, self.out_channels

    def data(self, dtype: type, rng: np.random.Generator) -> np.ndarray:
        shape = self.batch, self.in_channels, self.size, self.size
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def weights(self, distribution: str, rng: np.random.Generator) -> np.ndarray:
        """Either "uniform" over all of int8, or "laplace" and scaled per channel to 127, as trained weights are."""
        if distribution == "uniform":
            return rng.integers(-128, 127, self.kernel_shape, np.int8, endpoint=True)
        drawn = rng.laplace(size=self.kernel_shape)
        return np.rint(127 * drawn / abs(drawn).max((1, 2, 3), keepdims=True)).astype(np.int8)

    def reference(self, data: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """NCHW sums, tap by tap in float64, which holds each of them exactly."""
        top, left, bottom, right = self.pads
        padded = np.pad(data, [(0, 0), (0, 0), (top, bottom), (left, right)])
        span = (self.kernel - 1) * self.dilation + 1
        height, width = ((size - span) // self.stride + 1 for size in padded.shape[2:])
        by_group = weights.reshape(self.groups, -1, *weights.shape[1:]).astype(np.float64)
        sums = np.zeros((self.batch, self.groups, by_group.shape[1], height * width))
        for y, x in np.ndindex(self.kernel, self.kernel):
            seen = padded[:, :, y * self.dilation :: self.stride, x * self.dilation :: self.stride][
                ..., :height, :width
            ]
            pixels = seen.reshape(self.batch, self.groups, -1, height * width).astype(np.float64)
            sums += np.ascontiguousarray(by_group[..., y, x]) @ pixels
        return sums.reshape(self.batch, -1, height, width).astype(np.int32)


def read_workloads() -> list[Workload]:
    with Path(__file__).with_name("conv_int8_workloads.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    text = ("group", "padding")
    return [Workload(**{name: cell if name in text else int(cell) for name, cell in row.items()}) for row in rows]
