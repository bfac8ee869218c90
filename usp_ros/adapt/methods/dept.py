"""After DePT (Gao et al., 2022): learned tokens in each stage, and pseudo-labels refined from a memory bank.

The paper classifies. Here the tokens are extra keys and values, and the bank holds single pixels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from usp_ros.adapt import losses, views
from usp_ros.adapt.method import PROMPT, Method, Pause, network_part, under
from usp_ros.adapt.prediction import Sample, Segmented
from usp_ros.model.segformer import Weights
from usp_ros.settings import JITTERS

_TOKENS, _BANK, _PER_FRAME, _NEIGHBOURS = 4, 1024, 64, 4


class Dept(Method):
    def prepare(self) -> None:
        config, generator, device = self.network.checkpoint.config, self.generator(), self.network.device
        tokens = {
            f"{PROMPT}tokens{stage}": 0.02 * torch.randn(1, _TOKENS, width, generator=generator)
            for stage, width in enumerate(config.hidden_sizes)
        }
        self.train(lambda name: name.startswith("head."), tokens)
        self.follow(self.student)
        self.memory = {
            "features": torch.zeros(_BANK, config.decoder_hidden_size, device=device),
            "classes": torch.zeros(_BANK, config.num_labels, device=device),
        }
        self._served = self.serve(self.student)

    def predict(self, images: Tensor, cameras: Sequence[str], hints: Tensor) -> Segmented:
        output = self._served.segmenter(self.network.normalise(images), _tokens(self._served.weights))
        return Segmented(output.logits, hints)

    def learn(self, sample: Sample, pause: Pause) -> Tensor:
        generator = self.generator()
        teacher = self.network.segmenter(self.network.lower(network_part(self.teacher)), pause)
        output = teacher(self.network.normalise(sample.image), _tokens(self.teacher))
        label = self._refine(output.features, output.logits.softmax(1), sample.valid, generator)
        view = self.network.normalise(views.jitter(sample.image, JITTERS, generator))
        logits = self.network.differentiable(network_part(self.student), pause)(view, _tokens(self.student)).logits
        loss = self.descend(losses.consistency(logits, label, sample.valid, self.settings.confidence_threshold))
        self.update_teacher()
        return loss

    def _refine(self, features: Tensor, classes: Tensor, valid: Tensor, generator: torch.Generator) -> Tensor:
        """Average each pixel's probabilities with its nearest neighbours' in the bank, then add to the bank."""
        keys, own = F.normalize(features.float().flatten(0, 2), dim=1), classes[0].flatten(1).T
        nearest = (keys @ self.memory["features"].T).topk(_NEIGHBOURS).indices
        votes = own + self.memory["classes"][nearest].sum(1)
        picked = torch.randint(len(keys), (_PER_FRAME,), generator=generator).to(keys.device)
        usable = losses.valid_at(valid, classes.shape[2:]).flatten()[picked, None]
        start = self.steps * _PER_FRAME % _BANK
        self.memory["features"][start : start + _PER_FRAME] = keys[picked] * usable
        self.memory["classes"][start : start + _PER_FRAME] = own[picked] * usable
        return F.normalize(votes, p=1, dim=1).T.reshape(classes.shape)


def _tokens(weights: Weights) -> list[Tensor]:
    return list(under(PROMPT, weights).values())
