"""TENT (Wang et al., 2021): minimise entropy through the normalisation layers' scales and shifts."""

from collections.abc import Sequence

from torch import Tensor

from usp_ros.adapt.losses import valid_at
from usp_ros.adapt.method import Method, Pause
from usp_ros.adapt.prediction import Sample, Segmented
from usp_ros.model.masks import entropy


class Tent(Method):
    capturable = True

    def prepare(self) -> None:
        self.train(lambda name: "norm" in name)
        self._served = self.serve(self.student)

    def predict(self, images: Tensor, cameras: Sequence[str], hints: Tensor) -> Segmented:
        return Segmented(self.segment(self._served.segmenter, images), hints)

    def learn(self, sample: Sample, pause: Pause) -> Tensor:
        logits = self.network.differentiable(self.student, pause)(self.network.normalise(sample.image)).logits
        return self.descend((entropy(logits)[:, 0] * valid_at(sample.valid, logits.shape[2:])).mean())
