"""Uncertainty-based self-prompting (Wang et al., 2024). The presets differ only in their settings."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from usp_ros.adapt import losses, views
from usp_ros.adapt.method import Method, Pause, move_towards, network_part, prefixed, prompt_of, under
from usp_ros.adapt.prediction import Sample, Segmented
from usp_ros.adapt.prompt import ConvPrompt, drop
from usp_ros.adapt.tone import TonePrompt
from usp_ros.model.masks import entropy


class Usp(Method):
    def prepare(self) -> None:
        settings = self.settings
        self.prompt: TonePrompt | ConvPrompt | None = None
        if settings.prompt == "tone":
            self.prompt = TonePrompt(self.network)
        elif settings.prompt != "none":
            self.prompt = ConvPrompt(self.network, settings.prompt, settings.prompt_zero_start)
        start = self.prompt.initial(self.generator()) if self.prompt else {}
        self.train(
            lambda _: True, {prompt_of(camera) + name: t for camera in self.cameras for name, t in start.items()}
        )
        self.follow(network_part(self.student))
        # With one pass the teacher's mask is the published one, so that it can be the pseudo-label too.
        self._segmenter = self.serve(self.student | self.teacher if settings.one_pass else self.student)
        self._hinter = self.serve(self.teacher) if self.prompt and not settings.one_pass else None
        self.capturable = settings.one_pass and settings.prompt_keep == 1
        epsilon = self.network.checkpoint.architecture.batch_norm_eps
        self._variance_floor = epsilon / (self.network.weights["head.norm.running_var"] + epsilon) + 1e-6
        self._class_axes = losses.classifier_axes(self.network.weights) if settings.class_matching else None

    def predict(self, images: Tensor, cameras: Sequence[str], hints: Tensor) -> Segmented:
        if self.prompt is None:
            return Segmented(self.segment(self._segmenter.segmenter, images), hints)
        if self._hinter:
            hints = entropy(self.segment(self._hinter.segmenter, images))
        prompts = torch.cat(
            [
                self.prompt(under(prompt_of(camera), self._segmenter.weights), image[None], hint[None])
                for camera, image, hint in zip(cameras, images, hints, strict=True)
            ]
        )
        logits = self.network.logits(self._segmenter.segmenter, self.network.normalise(images) + prompts)
        return Segmented(logits, hints, prompts)

    def learn(self, sample: Sample, pause: Pause) -> Tensor:
        generator, owner = self.generator(), prompt_of(sample.camera)
        prompt = under(owner, self.student)
        before = {name: tensor.detach().clone() for name, tensor in prompt.items()}
        labels = self._pseudo_labels(sample, generator, pause)
        steps = [self.descend(self._loss(sample, label, generator, pause)) for label in labels]

        move_towards(network_part(self.student), self.initial, self.settings.source_pull)
        self.update_teacher()
        if self.settings.prompt_pace:
            kept = 1 - self.settings.prompt_pace * sample.hint.mean()  # Eq. 8
            for name, tensor in prompt.items():
                tensor.detach().lerp_(before[name], kept)  # Eq. 7
        move_towards(prefixed(owner, prompt), self.initial, self.settings.prompt_pull)
        return torch.stack(steps).mean()

    def _pseudo_labels(self, sample: Sample, generator: torch.Generator, pause: Pause) -> Iterator[Tensor]:
        if self.settings.one_pass:
            return iter([sample.logits.softmax(1)])
        teacher = self.network.segmenter(self.network.lower(self.teacher), pause)

        def segment(view: Tensor) -> Tensor:
            return teacher(self.network.normalise(views.jitter(view, self.settings.jitter, generator))).logits

        each = views.view_probabilities(segment, sample.image, self.settings.scales)
        return each if self.settings.loss_per_view else iter([views.mean(each)])

    def _loss(self, sample: Sample, teacher: Tensor, generator: torch.Generator, pause: Pause) -> Tensor:
        settings, image = self.settings, self.network.normalise(sample.image)
        if self.prompt:
            prompt = self.prompt(under(prompt_of(sample.camera), self.student), sample.image, sample.hint)
            if settings.prompt_keep < 1:
                draws = torch.rand(image.shape[2:], generator=generator).to(image.device)
                prompt = drop(prompt, draws, settings.prompt_keep, settings.prompt_threshold)
            image = image + prompt  # Eq. 5
        logits, features = self.network.differentiable(network_part(self.student), pause)(image)
        loss = settings.consistency_weight * losses.consistency(
            logits, teacher, sample.valid, settings.confidence_threshold
        )
        if settings.statistics_weight:
            loss = loss + settings.statistics_weight * losses.statistics(
                features, logits.detach().softmax(1), sample.valid, self._variance_floor, self._class_axes
            )
        return loss
