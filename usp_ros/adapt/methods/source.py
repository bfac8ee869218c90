"""The model as it was loaded."""

from collections.abc import Sequence

from torch import Tensor

from usp_ros.adapt.learned import Learned
from usp_ros.adapt.method import Method
from usp_ros.adapt.prediction import Sample, Segmented
from usp_ros.adapt.trainer import Trainer
from usp_ros.model.segmenter import Pause


class Source(Method):
    def prepare(self) -> Trainer:
        return Trainer(self.network, Learned())

    def predict(self, images: Tensor, cameras: Sequence[str], hints: Tensor) -> Segmented:
        return Segmented(self.segment(self.network.source, images), hints)

    def learn(self, sample: Sample, pause: Pause) -> Tensor:
        return sample.image.new_zeros(())
