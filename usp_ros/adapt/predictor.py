"""From camera frames to predictions: batching, the choice of model, and the full-size mask. Changes nothing."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from usp_ros.adapt.camera import Camera
from usp_ros.adapt.cover import Uncovered
from usp_ros.adapt.look import Fault, Look, inspect
from usp_ros.adapt.method import Method
from usp_ros.adapt.methods.source import Source
from usp_ros.adapt.prediction import Batch, Prediction, Sample, Segmented
from usp_ros.errors import FrameError
from usp_ros.model.device import download, input_size, network_input, upload
from usp_ros.model.masks import entropy, full_mask


@dataclass(frozen=True)
class _Input:
    camera: str
    uncovered: Uncovered
    look: Look
    frame: Tensor
    image: Tensor


class Predictor:
    def __init__(self, method: Method, cameras: Mapping[str, Camera]) -> None:
        self._method, self._cameras, self._network = method, cameras, method.network
        self._source = Source(method.network, method.settings, method.cameras)

    @torch.no_grad()
    def __call__(self, frames: Mapping[str, np.ndarray], revision: int, source_only: bool) -> list[Prediction]:
        settings = self._method.settings
        # Some methods differ from the source before their first step; frozen in that state means the source.
        source_only = source_only or (settings.mode == "frozen" and not self._method.trainer.steps)
        batches = defaultdict(list)
        for camera, pixels in frames.items():
            item = self._prepare(camera, pixels)
            batches[item.look.fault is Fault.BLIND, item.image.shape].append(item)

        results = {}
        for (blind, _), batch in batches.items():
            method = None if blind else self._source if source_only else self._method
            for item, prediction in zip(batch, self._run(batch, method, revision), strict=True):
                if not prediction.finite:
                    (stand_in,) = self._run([item], self._source, revision)
                    if not stand_in.finite:
                        raise FrameError("the source model's own output is not finite; try precision fp32")
                    prediction = replace(stand_in, finite=False)
                if settings.mode == "shadow" and not source_only:
                    source = prediction if blind else self._run([item], self._source, revision)[0]
                    prediction = replace(source, shadow=prediction, finite=prediction.finite)
                results[item.camera] = prediction
        return [results[camera] for camera in frames]

    def _prepare(self, camera: str, pixels: np.ndarray) -> _Input:
        uncovered, device = self._cameras[camera].cover.remove(pixels), self._network.device
        size = input_size(self._method.settings.size, pixels.shape[1], pixels.shape[0])
        frame = upload(pixels, device)
        picture = upload(uncovered.frame, device) if uncovered.filling else frame
        image = network_input(picture, self._network.architecture.fit(*size))
        return _Input(camera, uncovered, inspect(uncovered.frame), frame, image)

    def _run(self, batch: Sequence[_Input], method: Method | None, revision: int) -> list[Prediction]:
        """With no method, for blind frames: no class is likelier than another, and the mask has none."""
        names, settings = [item.camera for item in batch], self._method.settings
        images = torch.cat([item.image for item in batch]) if len(batch) > 1 else batch[0].image
        hints = torch.cat([self._cameras[name].hint for name in names])
        if settings.mode == "frozen":  # no longer updated, so only its level still means something
            hints = hints.mean((2, 3), keepdim=True).expand_as(hints)
        looks = upload(np.stack([item.look.weather for item in batch]), images.device)
        started = time.perf_counter()
        unsure = Segmented(images.new_zeros(len(batch), len(self._network.checkpoint.labels), 1, 1), hints)
        logits, hints, prompts = method.predict(Batch(images, names, hints, looks)) if method else unsure
        seconds = time.perf_counter() - started

        entropies = entropy(logits)
        tensors, samples = {".entropy": entropies.mean((1, 2, 3))}, []
        for index, item in enumerate(batch):
            covered, valid = self._cameras[item.camera].masks(item.uncovered.filling, images.shape[2:])
            if method:
                mask = full_mask(logits[index, None], *item.frame.shape[:2])
            else:
                mask = item.frame.new_full(item.frame.shape[:2], 255)
            tensors[item.camera] = mask if covered is None else mask.masked_fill_(covered, 255)
            if settings.guard and item.look.washed_out:  # the losses would ask for a street, and get one
                valid = torch.zeros_like(valid)
            elif settings.guard and not item.look.seen.all():
                valid = valid * F.interpolate(
                    upload(item.look.seen, images.device)[None, None].float(), images.shape[2:]
                )
            own = (logits[index, None], hints[index, None], valid, looks[index])
            samples.append(Sample(item.camera, item.image, *own, revision))
        host = download(tensors)
        return [
            Prediction(
                camera=item.camera,
                mask=host[item.camera],
                mean_entropy=float(host[".entropy"][index]),
                look=item.look,
                uncovered=item.uncovered,
                network_seconds=seconds,
                frame=item.frame,
                device_mask=tensors[item.camera],
                entropy=entropies[index, None],
                prompt=images.new_zeros(1, 3, 1, 1) if prompts is None else prompts[index, None],
                sample=samples[index],
                finite=math.isfinite(host[".entropy"][index]),
            )
            for index, item in enumerate(batch)
        ]
