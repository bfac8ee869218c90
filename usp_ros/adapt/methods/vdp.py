"""After VDP (Gan et al., 2023): a frozen network, and two learned patches on the image.

The paper classifies. The patches' size and places, and the measure of importance, are ours.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from usp_ros.adapt import losses, views
from usp_ros.adapt.method import PROMPT, Method, Pause, prompt_of
from usp_ros.adapt.prediction import Sample, Segmented
from usp_ros.model.segformer import Weights
from usp_ros.settings import JITTERS

_SHARED = PROMPT + "shared"
_SIDE = 128


class Vdp(Method):
    def prepare(self) -> None:
        names = [_SHARED, *(prompt_of(camera) + "patch" for camera in self.cameras)]
        self.train(lambda _: False, {name: torch.zeros(1, 3, _SIDE, _SIDE) for name in names})
        self.follow(names)
        self.memory = {"importance": torch.zeros_like(self.initial[_SHARED])}
        self._served = self.serve(self.teacher)

    def predict(self, images: Tensor, cameras: Sequence[str], hints: Tensor) -> Segmented:
        prompts = torch.cat([_place(self._served.weights, camera, images.shape[2:]) for camera in cameras])
        logits = self.network.logits(self.network.source, self.network.normalise(images) + prompts)
        return Segmented(logits, hints, prompts)

    def learn(self, sample: Sample, pause: Pause) -> Tensor:
        view = self.network.normalise(views.jitter(sample.image, JITTERS, self.generator()))
        logits = self.network.differentiable({}, pause)(
            view + _place(self.student, sample.camera, view.shape[2:])
        ).logits
        loss = losses.consistency(logits, sample.logits.softmax(1), sample.valid, self.settings.confidence_threshold)
        shared, importance = self.student[_SHARED], self.memory["importance"]
        before = shared.detach().clone()
        penalty = (importance * (shared - self.teacher[_SHARED]).square()).sum() / importance.sum().clamp_min(1e-12)
        loss = self.descend(loss + penalty)
        # An entry matters by how far the loss has moved it.
        importance.lerp_((shared.detach() - before).square(), 0.01)
        self.update_teacher()
        return loss


def _place(weights: Weights, camera: str, size: tuple[int, ...]) -> Tensor:
    """Each patch covers the middle half of the rows; the domain's lies left of the centre, the shared one right."""
    height, width = size[0] // 2, size[1] // 4
    patches = [F.interpolate(weights[name], (height, width)) for name in (prompt_of(camera) + "patch", _SHARED)]
    top = size[0] // 4
    return F.pad(torch.cat(patches, dim=3), (width, size[1] - 3 * width, top, size[0] - height - top))
