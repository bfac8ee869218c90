"""A checkpoint on a device: its source weights, and segmenters for any changes to them."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from usp_ros.model.checkpoint import Checkpoint
from usp_ros.model.device import PRECISIONS, choose_device, choose_precision
from usp_ros.model.graphs import Capture, Graphs, cuda_graph
from usp_ros.model.kernels import Kernels, OneDnnKernels
from usp_ros.model.offsets import Offsets
from usp_ros.model.segmenter import Pause, Segmenter, Weights, probe, relative_error

_log = logging.getLogger(__name__)


class Network:
    def __init__(self, checkpoint: Checkpoint, device: str = "auto", precision: str = "auto") -> None:
        self.checkpoint, self.architecture = checkpoint, checkpoint.architecture
        self.parts = self.architecture.parts(checkpoint.weights)
        self.device = choose_device(device)
        self.precision = choose_precision(precision, self.device)
        self.dtype = PRECISIONS[self.precision]
        self.weights = {name: tensor.to(self.device) for name, tensor in checkpoint.weights.items()}
        self.mean, self.std = (tensor.to(self.device) for tensor in checkpoint.normalisation)
        self._lowered = self.lower(self.weights)
        self.offsets = Offsets(self.weights, self.parts.biases)
        self.source = self._checked_source()
        self.capture: Capture | None = cuda_graph if self.device.type == "cuda" else None
        self.graphs = Graphs("predict", self.capture)

    def logits(self, segmenter: Segmenter, images: Tensor, *offsets: Tensor) -> Tensor:
        """The predicting thread's pass over normalised images; on CUDA, a graph."""

        def forward(batch: Tensor, offsets: Tensor | None = None) -> tuple[Tensor]:
            return (self.offset(segmenter, offsets)(batch).logits,)

        # The graph's entry keeps the segmenter's weights alive, and with them their addresses.
        return self.graphs.run(segmenter, forward, images, *offsets)[0]

    def offset(self, segmenter: Segmenter, offsets: Tensor | None) -> Segmenter:
        if offsets is None:
            return segmenter
        biases = self.offsets.added(offsets, segmenter.weights[self.offsets.names[0]].dtype)
        return replace(segmenter, weights=segmenter.weights | biases)

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def lower(self, changed: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> Weights:
        return self.architecture.lower(changed, self.weights, dtype or self.dtype)

    def pack(self, lowered: Weights, kernels: Kernels) -> Weights:
        return kernels.pack(lowered, self.dtype) if self.architecture.packable else {}

    def serving(self, lowered: Weights, pause: Pause = None) -> Segmenter:
        """For inference, with the source's weights wherever `lowered` has none."""
        return self.architecture.segmenter(self.source.weights | lowered, self.source.kernels, pause)

    def differentiable(self, changed: Mapping[str, Tensor], pause: Pause = None) -> Segmenter:
        return self.architecture.segmenter(self._lowered | self.lower(changed), Kernels(), pause)

    def variance_floor(self) -> Tensor:
        """The BatchNorm's epsilon, in the units of the features."""
        epsilon = self.architecture.batch_norm_eps or 0.0
        return epsilon / (self.weights["head.norm.running_var"] + epsilon) + 1e-6

    def classifier(self) -> Tensor:
        """(class, channel): how each active feature counts for each class. On the host."""
        return self.checkpoint.weights["head.classify.weight"].flatten(1) * self.checkpoint.weights["head.norm.weight"]

    def _checked_source(self) -> Segmenter:
        """oneDNN's fused kernels are private to torch, so they have to match the plain ones before they are used."""
        plain, kernels = self.differentiable({}), OneDnnKernels()
        if self.device.type != "cpu" or self.precision == "fp16" or not torch.backends.mkldnn.is_available():
            return plain
        try:
            fused = self.architecture.segmenter(self._lowered | self.pack(self._lowered, kernels), kernels)
            error = relative_error(fused(probe(96, 64)).logits, plain(probe(96, 64)).logits)
            if error < (1e-4 if self.precision == "fp32" else 0.1):
                return fused
            problem = f"they differ from the plain ones by {error:.2g}"
        except (RuntimeError, AttributeError) as failure:
            problem = str(failure).partition("\n")[0]
        _log.warning("running without oneDNN's fused kernels: %s", problem)
        return plain
