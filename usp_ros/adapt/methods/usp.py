"""Uncertainty-based self-prompting (Wang et al., 2024). The presets differ only in their settings."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from usp_ros.adapt import losses, views
from usp_ros.adapt.learned import Learned
from usp_ros.adapt.method import Method
from usp_ros.adapt.prediction import Sample, Segmented
from usp_ros.adapt.prompt import ConvPrompt, drop
from usp_ros.adapt.tone import TonePrompt
from usp_ros.adapt.trainer import Trainer
from usp_ros.errors import Interrupted, out_of_memory
from usp_ros.model.masks import entropy
from usp_ros.model.segmenter import Pause
from usp_ros.settings import UspSettings


class Usp(Method):
    settings: UspSettings

    def prepare(self) -> Trainer:
        settings = self.settings
        self.prompt: TonePrompt | ConvPrompt | None = None
        if settings.prompt == "tone":
            self.prompt = TonePrompt(self.network)
        elif settings.prompt != "none":
            self.prompt = ConvPrompt(self.network, settings.prompt, settings.prompt_zero_start)
        if settings.statistics_weight:
            self.require_features("method usp with statistics_weight 0, ")
            self._variance_floor, self._class_axes = self.network.variance_floor(), None
            if settings.class_matching:
                self._class_axes = losses.classifier_axes(self.network.classifier()).to(self.network.device)
        start = self.prompt.initial(self.generator(0)) if self.prompt else {}
        every = self.weights(self.network.parts.encoder + self.network.parts.head)
        initial = every | Learned(cameras=dict.fromkeys(self.cameras, start))
        trainer = Trainer(self.network, initial, settings.adam_beta1, teacher=every)
        # With one pass the teacher's mask is the published one, so that it can be the pseudo-label too.
        self._served = trainer.serve(trainer.student | trainer.teacher if settings.one_pass else trainer.student)
        self._hinter = trainer.serve(trainer.teacher) if self.prompt and not settings.one_pass else None
        self.capturable = settings.one_pass and settings.prompt_keep == 1
        return trainer

    def predict(self, images: Tensor, cameras: Sequence[str], hints: Tensor) -> Segmented:
        if self.prompt is None:
            return Segmented(self.segment(self._served.segmenter, images), hints)
        if self._hinter:
            hints = entropy(self.segment(self._hinter.segmenter, images))
        prompts = torch.cat(
            [
                self.prompt(self._served.copy.cameras[camera], image[None], hint[None])
                for camera, image, hint in zip(cameras, images, hints, strict=True)
            ]
        )
        logits = self.network.logits(self._served.segmenter, self.network.normalise(images) + prompts)
        return Segmented(logits, hints, prompts)

    def learn(self, sample: Sample, pause: Pause) -> Tensor:
        settings, trainer, generator = self.settings, self.trainer, self.generator(self.trainer.steps)
        prompt = trainer.student.of(sample.camera)
        before, steps = prompt.clone(), []
        try:
            for label in self._pseudo_labels(sample, generator, pause):
                steps.append(trainer.descend(self._loss(sample, label, generator, pause)))
        except Exception as error:
            # With a loss for each view, the views so far have moved the student. They then make a whole step.
            if not steps or not (isinstance(error, Interrupted) or out_of_memory(error)):
                raise

        Learned(trainer.student.network).move_towards(trainer.initial, settings.source_pull)
        trainer.update_teacher(settings.teacher_momentum)
        if settings.prompt_pace:
            kept = 1 - settings.prompt_pace * sample.hint.mean()  # Eq. 8
            for tensor, old in prompt.pairs(before):
                tensor.detach().lerp_(old, kept)  # Eq. 7
        prompt.move_towards(trainer.initial, settings.prompt_pull)
        return torch.stack(steps).mean()

    def _pseudo_labels(self, sample: Sample, generator: torch.Generator, pause: Pause) -> Iterator[Tensor]:
        if self.settings.one_pass:
            return iter([sample.logits.softmax(1)])
        teacher = self.network.serving(self.network.lower(self.trainer.teacher.network), pause)

        def segment(view: Tensor) -> Tensor:
            return teacher(self.network.normalise(views.jitter(view, self.settings.jitter, generator))).logits

        each = views.view_probabilities(segment, sample.image, self.settings.scales)
        return each if self.settings.loss_per_view else iter([views.mean(each)])

    def _loss(self, sample: Sample, teacher: Tensor, generator: torch.Generator, pause: Pause) -> Tensor:
        settings, image = self.settings, self.network.normalise(sample.image)
        if self.prompt:
            prompt = self.prompt(self.trainer.student.cameras[sample.camera], sample.image, sample.hint)
            if settings.prompt_keep < 1:
                draws = torch.rand(image.shape[2:], generator=generator).to(image.device)
                prompt = drop(prompt, draws, settings.prompt_keep, settings.prompt_threshold)
            image = image + prompt  # Eq. 5
        logits, features = self.network.differentiable(self.trainer.student.network, pause)(image)
        loss = settings.consistency_weight * losses.consistency(
            logits, teacher, sample.valid, settings.confidence_threshold
        )
        if settings.statistics_weight:
            assert features is not None
            loss = loss + settings.statistics_weight * losses.statistics(
                features, logits.detach().softmax(1), sample.valid, self._variance_floor, self._class_axes
            )
        return loss
