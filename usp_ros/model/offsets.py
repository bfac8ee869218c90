"""A change to many biases as one vector, so that it can be an input of the network and not a weight."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from usp_ros.model.segmenter import Segmenter, Weights


class Offsets:
    """Each entry is in units of its normalisation layer's scale, which makes one rate suit every layer."""

    def __init__(self, source: Weights, biases: Sequence[str]) -> None:
        self.names, self._sizes = biases, [len(source[name]) for name in biases]
        self.count = sum(self._sizes)
        if biases:
            scales = [source[name.removesuffix("bias") + "weight"] for name in biases]
            self._source = torch.cat([source[name] for name in biases])
            self._units = torch.cat([scale.square().mean().sqrt().expand_as(scale) for scale in scales])

    def added(self, offsets: Tensor, dtype: torch.dtype = torch.float32) -> Weights:
        biases = self._source.addcmul(offsets, self._units).to(dtype)
        return dict(zip(self.names, biases.split(self._sizes), strict=True))

    def applied(self, segmenter: Segmenter, offsets: Tensor | None) -> Segmenter:
        if offsets is None:
            return segmenter
        biases = self.added(offsets, segmenter.weights[self.names[0]].dtype)
        return replace(segmenter, weights=segmenter.weights | biases)
