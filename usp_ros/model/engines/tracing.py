"""A function of tensors as an ONNX file."""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_exporting = threading.Lock()  # the exporter keeps its state in globals


class _Wrapped(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function
        self.eval()  # the exporter gives this mode back afterwards, to a wrapped module too

    def forward(self, *inputs: Tensor) -> Any:
        return self._function(*inputs)


class _Portable(TorchFunctionMode):
    """ONNX has adaptive pooling only for sizes that divide, and pyramid heads need it for any."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.adaptive_avg_pool2d or len(args) != 2:
            return func(*args, **kwargs or {})
        maps, size = args[0], (args[1],) * 2 if isinstance(args[1], int) else args[1]
        down, across = (_averaging(int(side), int(to or side)) for side, to in zip(maps.shape[-2:], size, strict=True))
        return down @ maps @ across.T


def _averaging(large: int, small: int) -> Tensor:
    cells, places = torch.arange(small)[:, None], torch.arange(large)
    inside = ((places >= cells * large // small) & (places * small < (cells + 1) * large)).float()
    return inside / inside.sum(1, keepdim=True)


def write_onnx(
    function: Callable[..., Any], inputs: Mapping[str, Tensor], file: Path, outputs: Sequence[str] = ("logits",)
) -> None:
    """For inputs of these shapes. Tracing takes a few seconds for a B5."""
    with _exporting, torch.no_grad(), warnings.catch_warnings(), _Portable():
        warnings.simplefilter("ignore")  # each size that becomes a constant would warn
        names: dict[str, Any] = {"input_names": list(inputs), "output_names": list(outputs)}
        torch.onnx.export(_Wrapped(function), (*inputs.values(),), str(file), opset_version=17, dynamo=False, **names)
