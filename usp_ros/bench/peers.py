"""What `usp speed` measures us against: other runtimes, and the paper's step written plainly."""

import copy
import importlib.util
import sys
import warnings
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from usp_ros.adapt import views
from usp_ros.adapt.prompt import WIDTHS, drop
from usp_ros.model.masks import entropy, resize
from usp_ros.model.network import Network
from usp_ros.settings import UspSettings

Run = Callable[[], Any]
PEERS = ("stock_fp32", "stock_bf16", "onnxruntime_fp32", "openvino_fp32", "openvino_bf16")


def peers(model: nn.Module, images: Tensor, bf16: bool, scratch: Path) -> dict[str, Run]:
    """Those of PEERS that can run here. Each returns the logits."""
    found: dict[str, Run] = {"stock_fp32": lambda: model(images)}
    if bf16:
        halved, short = copy.deepcopy(model).bfloat16(), images.bfloat16()
        found["stock_bf16"] = lambda: halved(short)
    runtimes = [name for name in ("onnxruntime", "openvino") if importlib.util.find_spec(name)]
    if not runtimes or not importlib.util.find_spec("onnx") or not images.is_cpu:
        return found
    file, array, threads = str(scratch / "model.onnx"), images.numpy(), torch.get_num_threads()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (images,), file, input_names=["images"], dynamo=False)
    if "onnxruntime" in runtimes:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        found["onnxruntime_fp32"] = lambda: session.run(None, {"images": array})[0]
    if "openvino" in runtimes:
        # Importing it reports to Intel through this package, and does without if the import fails.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        import openvino

        for name, hint in [("fp32", "f32"), ("bf16", "bf16")][: 1 + bf16]:
            config = {"INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
            # Pinning would leave this thread on one core, to the cost of whoever runs next.
            compiled = openvino.Core().compile_model(file, "CPU", config | {"ENABLE_CPU_PINNING": False})
            found[f"openvino_{name}"] = lambda compiled=compiled: compiled(array)[0]  # type: ignore[misc]
    return found


def plain_paper_step(student: nn.Module, image: Tensor, network: Network) -> Run:
    """One frame of the paper on the stock model in fp32: the scored output, then the update."""
    paper, normalise = UspSettings(preset="paper"), network.normalise
    teacher = copy.deepcopy(student).requires_grad_(False)
    layers = [layer for pair in pairwise(WIDTHS["M"]) for layer in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU())]
    prompter = nn.Sequential(*layers[:-1], nn.Sigmoid()).to(image.device)
    optimiser = torch.optim.Adam([*student.parameters(), *prompter.parameters()], paper.learning_rate)
    generator, x, size = torch.Generator().manual_seed(0), normalise(image), image.shape[2:]

    def teach(view: Tensor) -> Tensor:
        view = resize(view, network.architecture.fit(view.shape[3], view.shape[2])[::-1])
        return teacher(normalise(views.jitter(view, paper.jitter, generator)))

    def step() -> Tensor:
        with torch.no_grad():
            hint = resize(entropy(teacher(x)), size)
            scored = student(x + prompter(torch.cat([x, hint], 1)))
            confidence, label = views.mean(views.view_probabilities(teach, image, paper.scales)).max(1)
        with torch.enable_grad():
            draws = torch.rand(size, device=x.device)
            prompt = drop(prompter(torch.cat([x, hint], 1)), draws, paper.prompt_keep, paper.prompt_threshold)
            losses = F.cross_entropy(resize(student(x + prompt), size), label, reduction="none")
            (losses * (confidence > paper.confidence_threshold)).mean().backward()
        before = [weight.detach().clone() for weight in prompter.parameters()]
        optimiser.step()
        optimiser.zero_grad()
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
                average.lerp_(weight, 1 - paper.teacher_momentum)
            for weight, old in zip(prompter.parameters(), before, strict=True):
                weight.lerp_(old, 1 - paper.prompt_pace * hint.mean())
        return scored

    return step
