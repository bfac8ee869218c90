"""Hugging Face SegFormer checkpoints, read into our weight names and written back."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import SegformerConfig, SegformerForSemanticSegmentation
from transformers.activations import ACT2FN
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from usp_ros.errors import ModelError
from usp_ros.model.kernels import Kernels
from usp_ros.model.segformer import Architecture, Segformer, Stage, Weights, lower

DEMO_FOLDER = Path(__file__).with_name("demo")
_IMAGENET: dict[str, Any] = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_PROCESSOR_FILE = "preprocessor_config.json"
_SHAPES: dict[str, dict[str, Any]] = {
    "b0": {"depths": [2, 2, 2, 2], "hidden_sizes": [32, 64, 160, 256], "decoder_hidden_size": 256},
    "b5": {"depths": [3, 6, 40, 3], "hidden_sizes": [64, 128, 320, 512], "decoder_hidden_size": 768},
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: SegformerConfig
    processor: dict[str, Any]
    architecture: Architecture
    weights: Weights  # fp32, never changed

    @property
    def labels(self) -> list[str]:
        names: dict[Any, str] = self.config.id2label or {}
        return [names[index] for index in sorted(names)]

    @property
    def normalisation(self) -> tuple[Tensor, Tensor]:
        """Mean and deviation, (1, 3, 1, 1), for an image in 0..1."""
        options = _IMAGENET | {key: value for key, value in self.processor.items() if value is not None}
        scale = 255 * options.get("rescale_factor", 1 / 255) if options.get("do_rescale", True) else 255
        pair = (options["image_mean"], options["image_std"]) if options.get("do_normalize", True) else (0, 1)
        mean, std = (torch.tensor(values).float().expand(3).reshape(1, 3, 1, 1) / scale for values in pair)
        return mean, std

    @cached_property
    def digest(self) -> str:
        """Names the weights whatever their file format, folder or transformers version."""
        digest = hashlib.sha256()
        for name in sorted(self.weights):
            digest.update(self.weights[name].contiguous().numpy().data)
        return digest.hexdigest()

    def stock(self, changed: Weights | None = None) -> SegformerForSemanticSegmentation:
        """The same network as transformers builds it, with `changed` weights in place of the source's."""
        model = SegformerForSemanticSegmentation(self.config).eval()
        weights = self.weights | (changed or {})
        with torch.no_grad():
            for name, tensor in stock_tensors(model).items():
                tensor.copy_(weights[name])
        return model

    def export(self, folder: Path, changed: Weights | None = None) -> None:
        self.stock(changed).save_pretrained(folder)
        processor = {"image_processor_type": "SegformerImageProcessor"} | self.processor
        (folder / _PROCESSOR_FILE).write_text(json.dumps(processor, indent=2) + "\n")


def load_checkpoint(name: str) -> Checkpoint:
    """Load a hub name, a folder, or `demo`."""
    source = str(DEMO_FOLDER if name == "demo" else Path(name).expanduser())
    local = name.startswith(("/", ".", "~")) or Path(source).exists()
    if local and not (Path(source) / "config.json").is_file():
        raise ModelError(f"model '{name}' is not a folder with a config.json in it")
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        model, report = SegformerForSemanticSegmentation.from_pretrained(source, output_loading_info=True)
        path = cached_file(source, _PROCESSOR_FILE, _raise_exceptions_for_missing_entries=False)
        processor = json.loads(Path(path).read_bytes()) if path else {}
    except Exception as error:  # the hub, safetensors, pickle and json each raise their own
        raise ModelError(
            f"cannot load model '{name}': {' '.join(str(error).split())[:400]}\n"
            "Without the hub, copy the checkpoint (config.json and model.safetensors or pytorch_model.bin) "
            "into a folder and name that: --model FOLDER, or model:=FOLDER in a launch file."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"model '{name}' is not a whole SegFormer for semantic segmentation: it lacks {len(missing)} tensors, "
            f"such as {missing[0]}, which would be random"
        )
    return from_stock(name, model, processor)


def random_checkpoint(shape: str) -> Checkpoint:
    """A Cityscapes-sized B0 or B5 with seeded random weights, good only for timing."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = SegformerForSemanticSegmentation(SegformerConfig(**_SHAPES[shape] | {"num_labels": 19}))
    return from_stock(f"{shape} shape, random weights", model, {})


def from_stock(name: str, model: SegformerForSemanticSegmentation, processor: dict[str, Any]) -> Checkpoint:
    model = model.float().eval()
    if not 2 <= model.config.num_labels <= 255:
        raise ModelError(f"model '{name}' has {model.config.num_labels} classes; a mono8 mask takes 2 to 255")
    weights = {key: tensor.detach().clone() for key, tensor in stock_tensors(model).items()}
    architecture = _architecture(model)
    probe = _probe()
    with torch.no_grad():
        ours = Segformer(architecture, lower(architecture, weights, torch.float32), Kernels())(probe).logits
        error = relative_error(ours, model(probe).logits)
    if not error < 1e-3:
        raise ModelError(
            f"model '{name}' has non-finite weights, or this transformers release computes SegFormer "
            f"in another way (relative error {error:.2g})"
        )
    return Checkpoint(name, model.config, processor, architecture, weights)


def stock_tensors(model: SegformerForSemanticSegmentation) -> Weights:
    """The model's tensors under our names, paired by the order in which its layers run, which renaming keeps."""
    ran: list[nn.Module] = []
    layers = [module for module in model.modules() if list(module.parameters(recurse=False))]
    hooks = [layer.register_forward_hook(lambda module, *_: ran.append(module)) for layer in layers]
    with torch.no_grad():
        model(_probe())
    for hook in hooks:
        hook.remove()
    names = _architecture(model).layers()
    if len(names) != len(ran):
        raise ModelError(f"this transformers release runs {len(ran)} layers where SegFormer has {len(names)}")
    return {
        f"{name}.{kind}": tensor
        for name, layer in zip(names, ran, strict=True)
        for kind in ("weight", "bias", "running_mean", "running_var")
        if (tensor := getattr(layer, kind, None)) is not None
    }


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))


def _architecture(model: SegformerForSemanticSegmentation) -> Architecture:
    config = model.config
    rows = zip(config.depths, config.num_attention_heads, config.sr_ratios, config.strides, strict=True)
    return Architecture(
        stages=tuple(Stage(*row) for row in rows),
        # Read from the layers: transformers ignores the config's layer_norm_eps.
        layer_norm_eps=next(layer.eps for layer in model.modules() if isinstance(layer, nn.LayerNorm)),
        batch_norm_eps=next(layer.eps for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)),
        activation=None if config.hidden_act == "gelu" else ACT2FN[config.hidden_act],
    )


def _probe() -> Tensor:
    return torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
