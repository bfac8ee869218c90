"""From camera frames to predictions: batching, the choice of model, and the full-size mask. Changes nothing."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from usp_ros.adapt.camera import Camera
from usp_ros.adapt.look import Look, inspect
from usp_ros.adapt.method import Method
from usp_ros.adapt.methods.source import Source
from usp_ros.adapt.prediction import Prediction, Sample
from usp_ros.errors import FrameError
from usp_ros.model.device import download, input_size, network_input, upload
from usp_ros.model.masks import entropy, full_mask


@dataclass(frozen=True)
class _Input:
    camera: str
    look: Look
    frame: Tensor
    image: Tensor


class Predictor:
    def __init__(self, method: Method, cameras: Mapping[str, Camera]) -> None:
        self._method, self._cameras = method, cameras
        self._source = Source(method.network, method.settings, method.cameras)

    @torch.no_grad()
    def __call__(self, frames: Mapping[str, np.ndarray], revision: int, source_only: bool) -> list[Prediction]:
        settings = self._method.settings
        # Some methods differ from the source before their first step; frozen in that state means the source.
        source_only = source_only or (settings.mode == "frozen" and not self._method.trainer.steps)
        batches = defaultdict(list)
        for camera, pixels in frames.items():
            frame, look = upload(pixels, self._method.network.device), inspect(pixels)
            size = input_size(settings.size, pixels.shape[1], pixels.shape[0])
            image = network_input(frame, self._method.network.architecture.fit(*size))
            # What was learned in one weather can do harm in another, so an unfamiliar frame gets the source.
            adapted = not source_only and (not settings.weather_reset or self._cameras[camera].familiar(look))
            batches[adapted, image.shape].append(_Input(camera, look, frame, image))

        results = {}
        for (adapted, _), batch in batches.items():
            for item, prediction in zip(batch, self._run(batch, adapted, revision), strict=True):
                if not prediction.finite:
                    (stand_in,) = self._run([item], False, revision)
                    if not stand_in.finite:
                        raise FrameError("the source model's own output is not finite; try precision fp32")
                    prediction = replace(stand_in, finite=False)
                if settings.mode == "shadow" and not source_only:
                    source = self._run([item], False, revision)[0] if adapted else prediction
                    prediction = replace(source, shadow=prediction, finite=prediction.finite)
                results[item.camera] = prediction
        return [results[camera] for camera in frames]

    def _run(self, batch: Sequence[_Input], adapted: bool, revision: int) -> list[Prediction]:
        names = [item.camera for item in batch]
        images = torch.cat([item.image for item in batch]) if len(batch) > 1 else batch[0].image
        hints = torch.cat([self._cameras[name].hint for name in names])
        if self._method.settings.mode == "frozen":  # no longer updated, so only its level still means something
            hints = hints.mean((2, 3), keepdim=True).expand_as(hints)
        started = time.perf_counter()
        logits, hints, prompts = (self._method if adapted else self._source).predict(images, names, hints)
        seconds = time.perf_counter() - started

        entropies = entropy(logits)
        tensors, valid = {".entropy": entropies.mean((1, 2, 3))}, []
        for index, item in enumerate(batch):
            ignored, usable = self._cameras[item.camera].masks(item.frame.shape[:2], images.shape[2:])
            mask = full_mask(logits[index, None], *item.frame.shape[:2])
            tensors[item.camera] = mask if ignored is None else mask.masked_fill_(ignored, 255)
            valid.append(usable)
        host = download(tensors)
        return [
            Prediction(
                camera=item.camera,
                mask=host[item.camera],
                mean_entropy=float(host[".entropy"][index]),
                look=item.look,
                network_seconds=seconds,
                frame=item.frame,
                device_mask=tensors[item.camera],
                entropy=entropies[index, None],
                prompt=images.new_zeros(1, 3, 1, 1) if prompts is None else prompts[index, None],
                sample=Sample(item.camera, item.image, logits[index, None], hints[index, None], valid[index], revision),
                finite=math.isfinite(host[".entropy"][index]),
            )
            for index, item in enumerate(batch)
        ]
