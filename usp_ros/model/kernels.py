"""The operations that SegFormer spends its time in, on channels-last (batch, height, width, channel) tensors."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# Queries per pass of the tiled attention, so that their scores stay in the CPU's cache.
_QUERY_TILE = 2048


def convolve(x: Tensor, weight: Tensor, bias: Tensor, stride: int, padding: int, groups: int = 1) -> Tensor:
    return F.conv2d(x.permute(0, 3, 1, 2), weight, bias, stride, padding, 1, groups).permute(0, 2, 3, 1)


class Kernels:
    """Public, differentiable torch operations: right on every device."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(x, weight, bias)

    def linear_add(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return residual + F.linear(x, weight, bias)

    def depthwise_gelu(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(convolve(x, weight, bias, 1, 1, len(weight)))

    def pack(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Stand-ins for those of `weights` that these kernels read faster in a layout of their own."""
        return {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attention on (batch, token, head, channel), with the query already scaled."""
        if query.is_cpu and query.dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported():
            # Without AMX, torch's fused attention misses the bf16 instructions that matmul uses.
            query, key, value = (t.transpose(1, 2) for t in (query, key, value))
            tiles = self._attend_tiles(query.split(_QUERY_TILE, dim=2), key, value)
            return torch.cat([tile.transpose(1, 2) for tile in tiles], dim=1)
        shape = query.shape
        if query.is_cpu and query.requires_grad:
            # The backward pass gives a thread whole heads, and a stage may have one: make batches of its queries.
            parts = math.gcd(shape[1], torch.get_num_threads())
            query = query.reshape(shape[0] * parts, -1, *shape[2:])
            key, value = key.repeat_interleave(parts, 0), value.repeat_interleave(parts, 0)
        query, key, value = (t.transpose(1, 2) for t in (query, key, value))
        return F.scaled_dot_product_attention(query, key, value, scale=1.0).transpose(1, 2).reshape(shape)

    def _attend_tiles(self, tiles: Sequence[Tensor], key: Tensor, value: Tensor) -> list[Tensor]:
        return [(tile @ key.mT).softmax(-1) @ value for tile in tiles]


class OneDnnKernels(Kernels):
    """CPU inference with the bias, residual and activation fused in. These have no gradient."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    def linear_add(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.binary(x, residual, weight, bias, "add")

    def depthwise_gelu(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        one = [1, 1]
        fused = torch.ops.mkldnn._convolution_pointwise
        return fused(x.permute(0, 3, 1, 2), weight, bias, one, one, one, len(weight), "gelu", [], "none").permute(
            0, 2, 3, 1
        )

    def pack(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        reorder = torch.ops.mkldnn._reorder_linear_weight
        return {name: reorder(weight.to(dtype), _QUERY_TILE) for name, weight in weights.items() if weight.ndim == 2}

    def _attend_tiles(self, tiles: Sequence[Tensor], key: Tensor, value: Tensor) -> list[Tensor]:
        """Softmax without its pass for the maximum, which is over half of its time.

        Centred keys give each query a mean score of zero, so its sum cannot underflow. Overflow is checked.
        """
        wide = key.float()
        centred = ((wide - wide.mean(2, keepdim=True)) * math.log2(math.e)).to(key.dtype).mT
        results = []
        for tile in tiles:
            powers = (tile @ centred).exp2_()
            sums = powers.sum(-1, keepdim=True)
            results += [(powers @ value).div_(sums)] if sums.max() < 1e30 else super()._attend_tiles([tile], key, value)
        return results
