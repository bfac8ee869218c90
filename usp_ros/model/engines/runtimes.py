"""The libraries that run a graph, and the choice among them."""

import sys
import threading
from abc import ABC, abstractmethod
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from usp_ros.errors import ModelError
from usp_ros.model.device import synchronise
from usp_ros.model.graphs import Function

_TENSORRT, _CUDA = "TensorrtExecutionProvider", "CUDAExecutionProvider"


class Runtime(ABC):
    name: str
    file = "model.onnx"  # in a cached folder

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device, self.precision = device, precision

    def store(self, onnx: Path) -> None:
        """Put a traced graph beside itself, in the form in which it is kept."""
        onnx.rename(onnx.with_name(self.file))

    @abstractmethod
    def compile(self, file: Path) -> Function:
        """From fp32 tensors on the device to new ones. Any thread may call it."""


class OpenVino(Runtime):
    name, file = "openvino", "model.xml"

    def store(self, onnx: Path) -> None:
        """OpenVINO holds on to the stored weights beside its own copy, so they are no wider than they need to be."""
        library = openvino()
        library.save_model(library.Core().read_model(onnx), onnx.with_name(self.file), self.precision != "fp32")
        onnx.unlink()

    def compile(self, file: Path) -> Function:
        options = {
            "INFERENCE_PRECISION_HINT": {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}[self.precision],
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,  # which would leave the calling thread on one core
        }
        request, lock = openvino().Core().compile_model(file, "CPU", options).create_infer_request(), threading.Lock()

        def run(*inputs: Tensor) -> tuple[Tensor, ...]:
            with lock:
                outputs = request.infer([tensor.detach().contiguous().numpy() for tensor in inputs], share_inputs=True)
            return tuple(map(torch.from_numpy, outputs.to_tuple()))

        return run


class OnnxRuntime(Runtime):
    name = "onnxruntime"

    def compile(self, file: Path) -> Function:
        library, device = _onnxruntime(), self.device
        options = library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
        options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores next
        session = library.InferenceSession(str(file), options, providers=self._providers(file.parent))
        if device.type == "cuda" and not {_TENSORRT, _CUDA} & {*session.get_providers()}:
            raise ModelError("ONNX Runtime could load neither its TensorRT nor its CUDA provider")
        shapes: dict[object, list[Any]] = {}

        def run(*inputs: Tensor) -> tuple[Tensor, ...]:
            inputs, binding = tuple(tensor.detach().contiguous() for tensor in inputs), session.io_binding()
            synchronise(device)
            for wanted, tensor in zip(session.get_inputs(), inputs, strict=True):
                binding.bind_input(wanted.name, *_place(tensor))
            if (key := tuple(tensor.shape for tensor in inputs)) not in shapes:  # the file may leave them open
                for output in session.get_outputs():
                    binding.bind_output(output.name, device.type, device.index or 0)
                session.run_with_iobinding(binding)
                shapes[key] = [output.shape() for output in binding.get_outputs()]
            outputs = tuple(torch.empty(shape, device=device) for shape in shapes[key])
            for output, tensor in zip(session.get_outputs(), outputs, strict=True):
                binding.bind_output(output.name, *_place(tensor))
            session.run_with_iobinding(binding)
            return outputs

        return run

    def _providers(self, folder: Path) -> list[Any]:
        if self.device.type != "cuda":
            return ["CPUExecutionProvider"]
        card = {"device_id": self.device.index}
        tensorrt = {
            "trt_fp16_enable": self.precision != "fp32",
            "trt_layer_norm_fp32_fallback": self.precision != "fp32",
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": str(folder),
        }
        offered = _onnxruntime().get_available_providers()
        return [pair for pair in ((_TENSORRT, card | tensorrt), (_CUDA, card)) if pair[0] in offered]


def choose_runtime(name: str, device: torch.device, precision: str) -> Runtime | None:
    """None is torch."""
    if name == "auto":
        name = _fastest(device, precision)
    if name == "torch":
        return None
    if missing := [package for package in (name, "onnx") if not find_spec(package)]:
        raise ModelError(f"engine {name} is not installed: {sys.executable} -m pip install {' '.join(missing)}")
    if name == "openvino" and device.type != "cpu":
        raise ModelError(f"engine openvino runs on a CPU, and the device is {device}")
    return (OpenVino if name == "openvino" else OnnxRuntime)(device, precision)


def openvino() -> Any:
    # OpenVINO and NNCF report their use through this package, and do without if it cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def _onnxruntime() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def _fastest(device: torch.device, precision: str) -> str:
    if not find_spec("onnx"):
        return "torch"
    if device.type == "cuda":
        tensorrt = find_spec("onnxruntime") and _TENSORRT in _onnxruntime().get_available_providers()
        return "onnxruntime" if tensorrt else "torch"
    # ONNX Runtime has only fp32 on a CPU, which is slower than torch's bf16.
    candidates = {"bf16": ["openvino"], "fp32": ["openvino", "onnxruntime"]}.get(precision, [])
    return next(filter(find_spec, candidates), "torch")


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device.type, tensor.device.index or 0, np.float32, tuple(tensor.shape), tensor.data_ptr()
