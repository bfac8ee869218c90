"""SegFormer weights as NVlabs' code and the papers built on it save them: an mmsegmentation .pth file."""

import logging
import re
import zipfile
from pathlib import Path
from typing import Any

import torch
from transformers import SegformerConfig, SegformerForSemanticSegmentation

from usp_ros.errors import ModelError
from usp_ros.model.segformer import SegformerArchitecture
from usp_ros.model.segmenter import Weights
from usp_ros.palette import CITYSCAPES

_log = logging.getLogger(__name__)
# What a training wrapper puts before each name: DataParallel, Lightning and torch.compile.
WRAPPER = re.compile(r"^(module|model|_orig_mod)\.")
_LAYERS = {
    "embed": "patch_embed{stage}.proj",
    "embed_norm": "patch_embed{stage}.norm",
    "norm": "norm{stage}",
    "head.fuse": "linear_fuse.conv",
    "head.norm": "linear_fuse.bn",
    "head.classify": "linear_pred",
}
_BLOCK_LAYERS = {
    "query": "attn.q",
    "key": "attn.kv",
    "value": "attn.kv",
    "out": "attn.proj",
    "reduce": "attn.sr",
    "reduce_norm": "attn.norm",
    "expand": "mlp.fc1",
    "depthwise": "mlp.dwconv.dwconv",
    "contract": "mlp.fc2",
}


class _Inert:
    """Stands in for whatever a file names besides tensors, such as the NumPy scores and loggers of its training."""

    def __init__(self, *_: Any, **__: Any) -> None: ...
    def __setstate__(self, _: Any) -> None: ...


def read_pickled(path: Path) -> Any:
    """No code runs: torch builds only tensors and plain containers."""
    named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    with torch.serialization.safe_globals([(_Inert, name) for name in named]):
        return torch.load(path, map_location="cpu", weights_only=True)


def load_mmseg(path: Path) -> SegformerForSemanticSegmentation:
    content = read_pickled(path)
    theirs = {_bare(name): tensor for name, tensor in content.get("state_dict", content).items()}
    if "decode_head.fusion_conv.conv.weight" in theirs:
        raise ModelError(
            f"{path} has mmsegmentation's own SegformerHead, with a BatchNorm and a ReLU after each projection. That "
            "is another network than NVlabs' SegFormer, whose .pth files and whose copies on the hub do load"
        )
    try:
        model = SegformerForSemanticSegmentation(_config(theirs, content.get("meta") or {})).eval()
        with torch.no_grad():
            for name, tensor in SegformerArchitecture(model).tensors(model).items():
                stored = theirs[_their_name(name)]
                if half := re.search(r"\.(key|value)\.", name):  # one layer there
                    stored = stored.chunk(2)[half[1] == "value"]
                tensor.copy_(stored.view(tensor.shape))
    except KeyError as error:
        raise ModelError(
            f"{path} is not a whole SegFormer in mmsegmentation's form (mmseg, as NVlabs saves it): it lacks {error}. "
            "For any other model, name its Hugging Face folder"
        ) from None
    return model


def _bare(name: str) -> str:
    while WRAPPER.match(name):
        name = WRAPPER.sub("", name)
    return name.replace("._orig_mod.", ".")


def _their_name(name: str) -> str:
    layer, _, kind = name.rpartition(".")
    if projection := re.fullmatch(r"head\.project(\d)", layer):
        return f"decode_head.linear_c{int(projection[1]) + 1}.proj.{kind}"
    if layer.startswith("head."):
        return f"decode_head.{_LAYERS[layer]}.{kind}"
    stage, *block, leaf = layer.removeprefix("stage").split(".")
    if block:
        return f"backbone.block{int(stage) + 1}.{block[0].removeprefix('block')}.{_BLOCK_LAYERS.get(leaf, leaf)}.{kind}"
    return f"backbone.{_LAYERS[leaf].format(stage=int(stage) + 1)}.{kind}"


def _config(theirs: Weights, meta: dict[str, Any]) -> SegformerConfig:
    """From the tensors' shapes. Heads, reductions and strides are the same from B0 to B5, and are the defaults."""
    stages = range(1, 5)
    widths = [len(theirs[f"backbone.norm{stage}.weight"]) for stage in stages]
    count, head_width = theirs["decode_head.linear_pred.weight"].shape[:2]
    classes = list(meta.get("CLASSES") or ())
    if len(classes) != count:
        classes = list(CITYSCAPES) if count == len(CITYSCAPES) else [f"LABEL_{index}" for index in range(count)]
        _log.warning("the file does not name its classes; taking them to be %s, %s and so on", *classes[:2])
    blocks = [name for name in theirs if re.fullmatch(r"backbone\.block\d\.\d+\.norm1\.weight", name)]
    return SegformerConfig(
        hidden_sizes=widths,
        depths=[sum(name.startswith(f"backbone.block{stage}.") for name in blocks) for stage in stages],
        mlp_ratios=[len(theirs[f"backbone.block{n}.0.mlp.fc1.weight"]) // widths[n - 1] for n in stages],
        decoder_hidden_size=head_width,
        id2label=dict(enumerate(classes)),
        label2id={name: index for index, name in enumerate(classes)},
    )
