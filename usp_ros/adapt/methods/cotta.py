"""CoTTA (Wang et al., 2022): a mean teacher over augmented views, and random returns to the source weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from usp_ros.adapt import losses, views
from usp_ros.adapt.method import Method, Pause, network_part
from usp_ros.adapt.prediction import Sample, Segmented
from usp_ros.model.masks import resize
from usp_ros.model.segformer import Weights

_RESTORE_CHANCE = 0.01


class Cotta(Method):
    def prepare(self) -> None:
        self.train(lambda _: True, self.prompts())
        self.follow(network_part(self.student))
        self._served = self.serve(self.student | self.teacher)

    def prompts(self) -> Weights:
        return {}

    def predict(self, images: Tensor, cameras: Sequence[str], hints: Tensor) -> Segmented:
        return Segmented(self.teacher_logits(images, images), hints)

    def learn(self, sample: Sample, pause: Pause) -> Tensor:
        return self.imitate(sample, sample.image, pause)

    def teacher_logits(self, plain: Tensor, prompted: Tensor) -> Tensor:
        """The teacher's plain view where the frozen model is confident, and its views' mean elsewhere."""

        def segment(view: Tensor) -> Tensor:
            return self._served.segmenter(self.network.normalise(view)).logits

        size = plain.shape[2:]
        confidence = resize(self.segment(self.network.source, plain), size).softmax(1).amax(1, keepdim=True)
        averaged = views.mean(views.view_probabilities(segment, prompted, self.settings.scales, flip=True))
        single = resize(segment(prompted), size).softmax(1)
        return torch.where(confidence > self.settings.confidence_threshold, single, averaged).clamp_min(1e-12).log()

    def imitate(self, sample: Sample, image: Tensor, pause: Pause) -> Tensor:
        weights = network_part(self.student)
        logits = self.network.differentiable(weights, pause)(self.network.normalise(image)).logits
        loss = self.descend(losses.consistency(logits, sample.logits.exp(), sample.valid, threshold=0))
        self.update_teacher()
        generator = torch.Generator(self.network.device).manual_seed(self.generator().initial_seed())
        for name, weight in weights.items():
            returns = torch.rand(weight.shape, generator=generator, device=weight.device) < _RESTORE_CHANCE
            weight.detach().copy_(torch.where(returns, self.initial[name], weight.detach()))
        return loss
