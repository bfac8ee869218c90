"""A checkpoint on a device: its source weights, and segmenters for any changes to them."""

import logging
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from usp_ros.model.checkpoint import Checkpoint, relative_error
from usp_ros.model.device import PRECISIONS, choose_device, choose_precision
from usp_ros.model.graphs import Capture, Graphs, cuda_graph
from usp_ros.model.kernels import Kernels, OneDnnKernels
from usp_ros.model.segformer import Segformer, Weights, lower

_log = logging.getLogger(__name__)


class Network:
    def __init__(self, checkpoint: Checkpoint, device: str = "auto", precision: str = "auto") -> None:
        self.checkpoint = checkpoint
        self.device = choose_device(device)
        self.precision = choose_precision(precision, self.device)
        self.dtype = PRECISIONS[self.precision]
        self.weights = {name: tensor.to(self.device) for name, tensor in checkpoint.weights.items()}
        self.mean, self.std = (tensor.to(self.device) for tensor in checkpoint.normalisation)
        self._lowered = self.lower(self.weights)
        self.source = self._checked_source()
        self.capture: Capture | None = cuda_graph if self.device.type == "cuda" else None
        self.graphs = Graphs("predict", self.capture)

    def logits(self, segmenter: Segformer, images: Tensor) -> Tensor:
        """The predicting thread's pass over normalised images; on CUDA, a graph."""
        # The graph's entry keeps the segmenter's weights alive, and with them their addresses.
        return self.graphs.run(segmenter, lambda batch: (segmenter(batch).logits,), images)[0]

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def lower(self, changed: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> Weights:
        if any(name.startswith("head.") for name in changed):
            head = {name: tensor for name, tensor in self.weights.items() if name.startswith("head.")}
            changed = {**head, **changed}
        return lower(self.checkpoint.architecture, changed, dtype or self.dtype)

    def segmenter(self, lowered: Weights, pause: Callable[[], None] | None = None) -> Segformer:
        """For inference, with the source's weights wherever `lowered` has none."""
        return Segformer(self.checkpoint.architecture, self.source.weights | lowered, self.source.kernels, pause)

    def differentiable(self, changed: Mapping[str, Tensor], pause: Callable[[], None] | None = None) -> Segformer:
        return Segformer(self.checkpoint.architecture, self._lowered | self.lower(changed), Kernels(), pause)

    def _checked_source(self) -> Segformer:
        """oneDNN's fused kernels are private to torch, so they have to match the plain ones before they are used."""
        plain = self.differentiable({})
        if self.device.type != "cpu" or self.precision == "fp16" or not torch.backends.mkldnn.is_available():
            return plain
        probe, kernels = torch.randn(1, 3, 64, 96, generator=torch.Generator().manual_seed(0)), OneDnnKernels()
        try:
            fused = Segformer(plain.architecture, self._lowered | kernels.pack(self._lowered, self.dtype), kernels)
            error = relative_error(fused(probe).logits, plain(probe).logits)
            if error < (1e-4 if self.precision == "fp32" else 0.1):
                return fused
            problem = f"they differ from the plain ones by {error:.2g}"
        except (RuntimeError, AttributeError) as failure:
            problem = str(failure).partition("\n")[0]
        _log.warning("running without oneDNN's fused kernels: %s", problem)
        return plain
