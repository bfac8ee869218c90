"""Judging learning steps without labels, and keeping a state to return to."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from usp_ros.adapt.learned import Learned
from usp_ros.adapt.method import Method
from usp_ros.adapt.prediction import Sample
from usp_ros.model.masks import resize
from usp_ros.model.segmenter import Pause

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
        self._method, self._trainer = method, method.trainer
        self.record, initial = Record(), method.trainer.initial
        self.good, self.candidate = (initial.clone() if method.settings.guard else Learned() for _ in range(2))
        source = method.network.checkpoint.weights
        self._source_size = math.hypot(*(float(source[name].norm()) for name in initial.network)) or 1.0

    @torch.no_grad()
    def drift(self) -> Tensor:
        """The student's distance from the source, over the source's size. Prompts count only if not finite."""
        student = self._trainer.student
        gaps = [torch.dist(*pair) for pair in Learned(student.network).pairs(self._trainer.initial)]
        gaps += [0 * prompt.sum() for prompt in student.prompts().tensors()]
        return torch.stack(gaps).norm() / self._source_size

    @torch.no_grad()
    def collapsed(self, sample: Sample, pause: Pause) -> bool:
        """Whether the adapted model sees far fewer classes than the source does in the same frame.

        That costs a pass, so it is asked only at the end of a probation, or when one class fills the mask.
        """
        settings, network = self._method.settings, self._method.network
        if not settings.guard:
            return False
        adapted = sample.logits.max(1).indices
        if _variety(adapted) > 1.8 and self.record.age + 1 < settings.probation:
            return False
        logits = network.serving({}, pause)(network.normalise(sample.image)).logits
        source = resize(logits, adapted.shape[1:]).max(1).indices
        # Disagreement alone proves nothing: in fog it is the gain.
        return float((adapted != source).float().mean()) > 0.3 and _variety(adapted) < 0.5 * _variety(source)

    @torch.no_grad()
    def probe(self, sample: Sample, pause: Pause) -> Tensor | None:
        """The student's class probabilities, to compare before and after a first step; otherwise None.

        Adam's first step moves every weight by the full rate, so it shows what that rate does to this model.
        """
        network, weights = self._method.network, self._trainer.student.network
        if not (self._method.settings.guard and self.record.fresh and weights):
            return None
        return network.serving(network.lower(weights), pause)(network.normalise(sample.image)).logits.softmax(1)

    def rates(self) -> tuple[float, float]:
        return self.record.backoff * self._network_rate(), self.record.backoff * self._method.settings.rates[1]

    def _network_rate(self) -> float:
        """Before the backoff."""
        return min(self._method.settings.rates[0], self.record.rate_limit)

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
        self.record.rate_limit = self._network_rate() * _GOOD_STRIDE / outcome.stride
        self._trainer.restore(self.candidate)
        return True

    def passed(self) -> None:
        record, probation = self.record, self._method.settings.probation
        record.age, record.calm, record.fresh = record.age + 1, record.calm + 1, False
        if record.age >= probation:
            self.good.copy_from(self.candidate)
            self.candidate.copy_from(self._trainer.served[0].learned)
            record.age = 0
            if record.calm >= 2 * probation:
                record.rolled_back, record.backoff = False, min(1.0, 2 * record.backoff)

    def failed(self, outcome: Outcome | None) -> str:
        """Go back, and learn more slowly. Returns where to."""
        record = self.record
        if outcome and self._drifted(outcome):
            record.rate_limit = self._network_rate() / 4
        else:
            record.backoff /= 4
        again = record.rolled_back or not self.good.tensors()
        self.return_to(self._trainer.initial if again else self.good)
        record.calm, record.rolled_back = 0, True
        return "the source" if again else "the last good state"

    def _drifted(self, outcome: Outcome) -> bool:
        return self._method.settings.guard and outcome.drift > self._method.settings.max_drift

    def return_to(self, learned: Learned) -> None:
        self._trainer.restore(learned)
        self.candidate.copy_from(learned)
        if learned is not self.good:
            self.good.copy_from(learned)
        self.record.age, self.record.fresh = 0, True


def _variety(mask: Tensor) -> float:
    """The number of equally large classes that would be as diverse as this mask."""
    shares = mask.flatten().bincount() / mask.numel()
    return float(torch.special.entr(shares).sum().exp())
