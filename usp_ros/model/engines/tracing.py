"""A function of tensors as an ONNX file."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

_exporting = threading.Lock()  # the exporter keeps its state in globals


class _Wrapped(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function
        self.eval()  # the exporter gives this mode back afterwards, to a wrapped module too

    def forward(self, *inputs: Tensor) -> Any:
        return self._function(*inputs)


def write_onnx(
    function: Callable[..., Any], inputs: Mapping[str, Tensor], file: Path, outputs: Sequence[str] = ("logits",)
) -> None:
    """For inputs of these shapes. Tracing takes a few seconds for a B5, where torch.export takes a minute."""
    with _exporting, torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # each size that becomes a constant would warn
        names: dict[str, Any] = {"input_names": list(inputs), "output_names": list(outputs)}
        torch.onnx.export(_Wrapped(function), (*inputs.values(),), str(file), opset_version=17, dynamo=False, **names)
