"""Judging learning steps without labels, and keeping a state to return to."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from usp_ros.adapt.method import Method, Pause, copy_into, network_part, prefixed
from usp_ros.adapt.prediction import Sample
from usp_ros.model.masks import resize
from usp_ros.model.segformer import Weights


@dataclass(frozen=True)
class Outcome:
    """What one learning step did."""

    loss: float
    drift: float  # not finite if any weight is not
    collapsed: bool = False


@dataclass
class Record:
    age: int = 0  # steps since the candidate was taken
    calm: int = 0  # steps since the last rollback
    rolled_back: bool = False  # so a second failure goes to the source
    rate_scale: float = 1.0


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

    def objection(self, outcome: Outcome) -> str:
        """Why the step must not be published; empty if it may."""
        settings = self._method.settings
        if not math.isfinite(outcome.loss + outcome.drift):
            return "a loss, gradient or weight is not finite"
        if settings.guard and outcome.drift > settings.max_drift:
            return f"the weights drifted {outcome.drift:.1%} from the source"
        return "the classes collapsed" if outcome.collapsed else ""

    def passed(self) -> None:
        record, probation = self.record, self._method.settings.probation
        record.age += 1
        record.calm += 1
        if record.age >= probation:
            copy_into(self.good, self._candidate)
            copy_into(self._candidate, self._method.served[0].learned)
            record.age = 0
            if record.calm >= 2 * probation:
                record.rolled_back, record.rate_scale = False, min(1.0, 2 * record.rate_scale)

    def failed(self) -> str:
        """Go back, and learn more slowly. Returns where to."""
        again = self.record.rolled_back or not self.good
        self.return_to(self._method.initial if again else self.good)
        self.record = Record(rolled_back=True, rate_scale=self.record.rate_scale / 4)
        return "the source" if again else "the last good state"

    def return_to(self, weights: Weights) -> None:
        self._method.restore(weights)
        copy_into(self._candidate, weights)
        if weights is not self.good:
            copy_into(self.good, weights)
        self.record.age = 0

    def tensors(self) -> Weights:
        return prefixed("guard.good.", self.good) | prefixed("guard.candidate.", self._candidate)


def _variety(mask: Tensor) -> float:
    """The number of equally large classes that would be as diverse as this mask."""
    shares = mask.flatten().bincount() / mask.numel()
    return float(torch.special.entr(shares).sum().exp())
