"""SegFormer as a function of a flat dictionary of weights, under names of our own.

Student, teacher and source are then dictionaries that share whatever is not learned.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from usp_ros.model.kernels import Kernels, convolve

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Stage:
    depth: int
    heads: int
    reduction: int
    stride: int


@dataclass(frozen=True)
class Architecture:
    stages: tuple[Stage, ...]
    layer_norm_eps: float
    batch_norm_eps: float
    activation: Callable[[Tensor], Tensor] | None = None  # None is GELU, which has a fused kernel

    def layers(self) -> list[str]:
        """Every layer that has weights, in the order in which it runs."""
        names = []
        for index, stage in enumerate(self.stages):
            reduce = ["reduce", "reduce_norm"] if stage.reduction > 1 else []
            block = ["norm1", "query", *reduce, "key", "value", "out", "norm2", "expand", "depthwise", "contract"]
            blocks = [f"block{number}.{layer}" for number in range(stage.depth) for layer in block]
            names += [f"stage{index}.{layer}" for layer in ("embed", "embed_norm", *blocks, "norm")]
        projections = [f"head.project{index}" for index in range(len(self.stages))]
        return [*names, *projections, "head.fuse", "head.norm", "head.classify"]


class Output(NamedTuple):
    logits: Tensor  # (batch, class, height / 4, width / 4), fp32
    features: Tensor  # the head's BatchNorm input, channels last, in source deviations from the source mean


def lower(architecture: Architecture, weights: Mapping[str, Tensor], dtype: torch.dtype) -> Weights:
    """The form of `weights` that `Segformer` computes with. Differentiable, and any subset may be given.

    The head's layers are folded into each other, so they come all together or not at all.
    """
    weights = dict(weights)
    if "head.fuse.weight" in weights:
        _fold_head(architecture, weights)
    lowered = {}
    for name, weight in weights.items():
        if ".query." in name:
            weight = weight * (len(weight) / architecture.stages[int(name[len("stage")])].heads) ** -0.5
        if name == "head.classify.weight":
            weight = weight.flatten(1)
        # fp16 overflows in the residual stream, so that and the LayerNorms which read it stay in fp32.
        wide = dtype == torch.float16 and name.startswith("stage") and "norm" in name
        layout = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
        lowered[name] = weight.to(torch.float32 if wide else dtype).contiguous(memory_format=layout)
    return lowered


def _fold_head(architecture: Architecture, weights: Weights) -> None:
    """Projection, upsampling, fuse and standardisation are all linear: apply their product before upsampling."""
    scale = (weights.pop("head.norm.running_var") + architecture.batch_norm_eps).rsqrt()
    fuse = weights.pop("head.fuse.weight").flatten(1) * scale[:, None]
    offset = weights.pop("head.norm.running_mean") * scale
    for index, part in enumerate(reversed(fuse.chunk(len(architecture.stages), dim=1))):
        weights[f"head.project{index}.weight"] = part @ weights[f"head.project{index}.weight"]
        weights[f"head.project{index}.bias"] = part @ weights[f"head.project{index}.bias"]
    weights["head.project0.bias"] = weights["head.project0.bias"] - offset


@dataclass(frozen=True, eq=False)
class Segformer:
    architecture: Architecture
    weights: Weights  # lowered
    kernels: Kernels
    pause: Callable[[], None] | None = None  # called between blocks, in the backward pass too

    def __call__(self, images: Tensor, tokens: Sequence[Tensor] | None = None) -> Output:
        """Segment normalised (batch, 3, height, width) images. `tokens` join each stage's keys and values."""
        x = self._boundary(images.permute(0, 2, 3, 1))
        features = None
        for index, stage in enumerate(self.architecture.stages):
            x = self._stage(f"stage{index}", stage, x, tokens[index] if tokens else None)
            part = self._linear(f"head.project{index}", x)
            if features is None:
                features = part
            else:
                part = F.interpolate(part.permute(0, 3, 1, 2), features.shape[1:3], mode="bilinear")
                # In place on the view instead, autograd would copy the whole of it three times.
                features = self._boundary(part.add_(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        assert features is not None
        return Output(self.classify(features), features)

    def classify(self, features: Tensor, keep: Tensor | None = None) -> Tensor:
        """Logits from the head's features; `keep` scales the classifier's inputs, for dropout."""
        scale, shift = self._pair("head.norm")
        hidden = torch.addcmul(shift, features, scale).relu_()
        if keep is not None:
            hidden = hidden * keep.to(hidden.dtype)
        return self._linear("head.classify", hidden).float().permute(0, 3, 1, 2)

    def _stage(self, name: str, stage: Stage, x: Tensor, tokens: Tensor | None) -> Tensor:
        weight, bias = self._pair(f"{name}.embed")
        x = convolve(x.to(weight.dtype).contiguous(), weight, bias, stage.stride, weight.shape[-1] // 2)
        x = self._boundary(self._norm(f"{name}.embed_norm", x).to(self.weights[f"{name}.embed_norm.weight"].dtype))
        for number in range(stage.depth):
            x = self._boundary(self._attention(f"{name}.block{number}", stage, x, tokens))
            x = self._boundary(self._mix(f"{name}.block{number}", x))
        return self._norm(f"{name}.norm", x)

    def _attention(self, name: str, stage: Stage, x: Tensor, tokens: Tensor | None) -> Tensor:
        context = self._norm(f"{name}.norm1", x)
        query = self._linear(f"{name}.query", context).flatten(1, 2)
        if stage.reduction > 1:
            context = convolve(context, *self._pair(f"{name}.reduce"), stage.reduction, 0)
            context = self._norm(f"{name}.reduce_norm", context)
        context = context.flatten(1, 2)
        if tokens is not None:
            context = torch.cat([context, tokens.to(context.dtype).expand(len(context), -1, -1)], dim=1)
        key, value = self._linear(f"{name}.key", context), self._linear(f"{name}.value", context)
        attended = self.kernels.attend(*(t.unflatten(-1, (stage.heads, -1)) for t in (query, key, value)))
        return self.kernels.linear_add(attended.reshape(x.shape), *self._pair(f"{name}.out"), x)

    def _mix(self, name: str, x: Tensor) -> Tensor:
        hidden = self._linear(f"{name}.expand", self._norm(f"{name}.norm2", x))
        weight, bias = self._pair(f"{name}.depthwise")
        if self.architecture.activation is None:
            hidden = self.kernels.depthwise_gelu(hidden, weight, bias)
        else:
            hidden = self.architecture.activation(convolve(hidden, weight, bias, 1, 1, len(weight)))
        return self.kernels.linear_add(hidden, *self._pair(f"{name}.contract"), x)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self._pair(name)
        normal = F.layer_norm(x.to(weight.dtype), weight.shape, weight, bias, self.architecture.layer_norm_eps)
        return normal.to(self.weights["head.classify.weight"].dtype)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return self.kernels.linear(x, *self._pair(name))

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def _boundary(self, x: Tensor) -> Tensor:
        if (pause := self.pause) is not None:
            pause()
            if x.requires_grad:
                x.register_hook(lambda _: pause())
        return x
