"""Judging learning steps without labels, and keeping a state to return to."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from usp_ros.adapt.method import Method, Pause, copy_into, network_part, prefixed
from usp_ros.adapt.prediction import Sample
from usp_ros.model.masks import resize
from usp_ros.model.segformer import Weights

_LONGEST_STRIDE, _GOOD_STRIDE = 0.2, 0.07


@dataclass(frozen=True)
class Outcome:
    """What one learning step did."""

    loss: float
    drift: float  # not finite if any weight is not
    collapsed: bool = False
    stride: float = 0.0  # of a first step: how much of the class probabilities it moved


@dataclass
class Record:
    age: int = 0  # steps since the candidate was taken
    calm: int = 0  # steps since the last rollback
    rolled_back: bool = False  # so a second failure goes to the source
    fresh: bool = True  # no step has been taken from the candidate
    backoff: float = 1.0  # scales both rates after a failure, and recovers
    rate_limit: float = 1.0  # the network's learning rate, where this model has shown that it takes no more


class Guard:
    def __init__(self, method: Method) -> None:
        self._method = method
        self.record = Record()
        self.good, self._candidate = (
            {name: tensor.clone() for name, tensor in method.initial.items() if method.settings.guard} for _ in range(2)
        )
        self._source_size = math.hypot(*(float(t.norm()) for t in network_part(method.initial).values())) or 1.0

    @torch.no_grad()
    def drift(self) -> Tensor:
        """The student's distance from the source, over the source's size. Prompts count only if not finite."""
        method = self._method
        weights = network_part(method.student)
        gaps = [torch.dist(weight, method.initial[name]) for name, weight in weights.items()]
        gaps += [0 * prompt.sum() for name, prompt in method.student.items() if name not in weights]
        return torch.stack(gaps).norm() / self._source_size

    @torch.no_grad()
    def collapsed(self, sample: Sample, pause: Pause) -> bool:
        """Whether the adapted model sees far fewer classes than the frozen one does in the same frame.

        That costs a pass, so it is asked only at the end of a probation, or when one class fills the mask.
        """
        settings, network = self._method.settings, self._method.network
        if not settings.guard:
            return False
        adapted = sample.logits.max(1).indices
        if _variety(adapted) > 1.8 and self.record.age + 1 < settings.probation:
            return False
        logits = network.segmenter({}, pause)(network.normalise(sample.image)).logits
        frozen = resize(logits, adapted.shape[1:]).max(1).indices
        # Disagreement alone proves nothing: in fog it is the gain.
        return float((adapted != frozen).float().mean()) > 0.3 and _variety(adapted) < 0.5 * _variety(frozen)

    @torch.no_grad()
    def probe(self, sample: Sample, pause: Pause) -> Tensor | None:
        """The student's class probabilities, to compare before and after a first step; otherwise None.

        Adam's first step moves every weight by the full rate, so it shows what that rate does to this model.
        """
        network, weights = self._method.network, network_part(self._method.student)
        if not (self._method.settings.guard and self.record.fresh and weights):
            return None
        return network.segmenter(network.lower(weights), pause)(network.normalise(sample.image)).logits.softmax(1)

    def rates(self) -> tuple[float, float]:
        settings, record = self._method.settings, self.record
        network = min(settings.learning_rate, record.rate_limit)
        return record.backoff * network, record.backoff * settings.prompt_learning_rate

    def objection(self, outcome: Outcome) -> str:
        """Why the state must be rolled back; empty if it need not."""
        if not math.isfinite(outcome.loss + outcome.drift + outcome.stride):
            return "a loss, gradient or weight is not finite"
        if self._drifted(outcome):
            return f"the weights drifted {outcome.drift:.1%} from the source"
        return "the classes collapsed" if outcome.collapsed else ""

    def shorten_stride(self, outcome: Outcome) -> bool:
        """If a first step went too far, take it back and lower the rate to fit."""
        if outcome.stride <= _LONGEST_STRIDE:
            return False
        self.record.rate_limit = self.rates()[0] * _GOOD_STRIDE / outcome.stride
        self._method.restore(self._candidate)
        return True

    def passed(self) -> None:
        record, probation = self.record, self._method.settings.probation
        record.age, record.calm, record.fresh = record.age + 1, record.calm + 1, False
        if record.age >= probation:
            copy_into(self.good, self._candidate)
            copy_into(self._candidate, self._method.served[0].learned)
            record.age = 0
            if record.calm >= 2 * probation:
                record.rolled_back, record.backoff = False, min(1.0, 2 * record.backoff)

    def failed(self, outcome: Outcome | None) -> str:
        """Go back, and learn more slowly. Returns where to."""
        record = self.record
        if outcome and self._drifted(outcome):
            record.rate_limit = self.rates()[0] / 4
        else:
            record.backoff /= 4
        again = record.rolled_back or not self.good
        self.return_to(self._method.initial if again else self.good)
        record.calm, record.rolled_back = 0, True
        return "the source" if again else "the last good state"

    def _drifted(self, outcome: Outcome) -> bool:
        return self._method.settings.guard and outcome.drift > self._method.settings.max_drift

    def return_to(self, weights: Weights) -> None:
        self._method.restore(weights)
        copy_into(self._candidate, weights)
        if weights is not self.good:
            copy_into(self.good, weights)
        self.record.age, self.record.fresh = 0, True

    def tensors(self) -> Weights:
        return prefixed("guard.good.", self.good) | prefixed("guard.candidate.", self._candidate)


def _variety(mask: Tensor) -> float:
    """The number of equally large classes that would be as diverse as this mask."""
    shares = mask.flatten().bincount() / mask.numel()
    return float(torch.special.entr(shares).sum().exp())
