"""The one object that the node, `evaluate` and `process` drive.

A frame goes through `predict`, `observe`, `learn` and `commit`. `learn` may run on another thread while
`predict` and `observe` go on. Everything else that changes state needs that thread to be idle.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from usp_ros.adapt.camera import Camera
from usp_ros.adapt.guard import Guard, Outcome, Record
from usp_ros.adapt.method import Pause, prompt_of
from usp_ros.adapt.methods import METHODS
from usp_ros.adapt.prediction import Prediction, Sample
from usp_ros.adapt.predictor import Predictor
from usp_ros.errors import UspError
from usp_ros.model.checkpoint import load_checkpoint
from usp_ros.model.graphs import Graphs
from usp_ros.model.network import Network
from usp_ros.settings import Settings

_log = logging.getLogger(__name__)
# Fewer unfamiliar frames than this are a passing lorry or a bridge, and cost nothing that was learned.
_WEATHER_CHANGE_FRAMES = 3


@dataclass(frozen=True)
class Verdict:
    """What follows from a frame."""

    distrust: str = ""  # why its mask should not be relied on
    sample: Sample | None = None  # to learn from
    shed: bool = False  # it would have been learned from, had the learner been free


def load_network(settings: Settings) -> Network:
    return Network(load_checkpoint(settings.model), settings.device, settings.precision)


class Adapter:
    def __init__(
        self,
        network: Network,
        settings: Settings,
        cameras: Sequence[str] = ("camera",),
        ignore: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self.network = network
        self.method = METHODS[settings.method](network, settings, cameras)
        self.guard = Guard(self.method)
        self.cameras = {name: Camera(network.device, (ignore or {}).get(name)) for name in cameras}
        self.revision = 0
        self._restored = 0  # the revision of the last reset, rollback or load
        self.loss = 0.0
        self.counts: Counter[str] = Counter()
        self.events: deque[str] = deque(maxlen=64)  # for the caller to take
        self._predictor = Predictor(self.method, self.cameras)
        self._doubted: dict[str, int] = {}  # by camera, the revision that a rollback made
        capture = network.capture if self.method.capturable else None
        self.graphs = Graphs("learning", capture, lambda: list(self.method.tensors().values()))

    @property
    def settings(self) -> Settings:
        return self.method.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        """Only the settings that are declared live may differ."""
        self.method.settings = settings

    def predict(self, frames: Mapping[str, np.ndarray], *, source_only: bool = False) -> list[Prediction]:
        """Segment one RGB frame for each named camera. Changes nothing."""
        return self._predictor(frames, self.revision, source_only)

    def observe(
        self, prediction: Prediction, *, busy: bool = False, stop_learning: Callable[[], bool] = lambda: True
    ) -> Verdict:
        """Note a published frame, and decide whether to learn from it.

        `busy` says that no sample can be taken now. `stop_learning` makes the other thread idle, if it can.
        """
        name, look, settings = prediction.camera, prediction.look, self.settings
        camera, history = self.cameras[name], self.cameras[name].history
        if not prediction.finite:
            if prediction.revision >= self._restored and stop_learning():
                self._roll_back("the adapted model's output is not finite")
            return Verdict("the adapted model's output is not finite; this is the source's mask")
        distrust = ""
        if name in self._doubted and prediction.revision >= self._doubted[name]:
            distrust = "the model has just been rolled back"
            del self._doubted[name]
        if fault := camera.fault(look):
            distrust = f"the frame is {fault}"
            self.counts[f"{fault} frames"] += 1
            if fault != history.fault:
                self._event("unfit runs", f"{name}: frames are {fault}")
        history.fault = fault
        if settings.mode == "frozen" or not self.method.student or (fault and settings.guard):
            return Verdict(distrust)

        adapted = prediction.shadow or prediction
        camera.remember(adapted.entropy)
        history.waited += 1
        if settings.weather_reset and history.weather and not camera.familiar(look):
            history.unfamiliar += 1
            if history.unfamiliar < _WEATHER_CHANGE_FRAMES or not stop_learning():
                return Verdict(distrust)
            self._change_weather(name)
            busy = False
        history.unfamiliar = 0
        if history.waited < settings.learn_every or (settings.guard and camera.standing(look)):
            return Verdict(distrust)
        if busy:
            return Verdict(distrust, shed=True)
        camera.learns_from(look)
        ready = torch.cuda.current_stream().record_event() if self.network.device.type == "cuda" else None
        return Verdict(distrust, replace(adapted.sample, ready=ready))

    def learn(self, sample: Sample, pause: Pause = None) -> Outcome:
        """One step. Masks are unaffected until `commit`. `pause` is called often, and may wait or raise."""
        if sample.ready:
            torch.cuda.current_stream().wait_event(sample.ready)

        def step(image: Tensor, logits: Tensor, hint: Tensor, valid: Tensor) -> tuple[Tensor, ...]:
            loss = self.method.learn(Sample(sample.camera, image, logits, hint, valid), pause)
            for served in self.method.served:
                served.stage()
            return loss, self.guard.drift()

        self.method.set_rates(*self.guard.rates())
        collapsed, before = self.guard.collapsed(sample, pause), self.guard.probe(sample, pause)
        numbers = self.graphs.run(sample.camera, step, sample.image, sample.logits, sample.hint, sample.valid)
        loss, drift = torch.stack(numbers).tolist()
        # No pause from here on: the step has been taken, and must reach `commit`.
        after = self.guard.probe(sample, None)
        stride = 0.0 if before is None or after is None else float((after - before).abs().sum(1).mean() / 2)
        return Outcome(loss, drift, collapsed, stride)

    def commit(self, outcome: Outcome) -> bool:
        """Between frames: publish the step's weights, or go back. Returns whether that was a rollback."""
        self.method.steps += 1
        if objection := self.guard.objection(outcome):
            self._roll_back(objection, outcome)
            return True
        if self.guard.shorten_stride(outcome):
            rate = self.guard.record.rate_limit
            self.changed("rate reductions", f"the first step went too far; the learning rate is now {rate:.2g}")
            return False
        for served in self.method.served:
            served.publish()
        self.guard.passed()
        self.loss = outcome.loss
        self.revision += 1
        return False

    def follow_up(self, prediction: Prediction) -> Verdict:
        """Observe, learn and commit at once, for callers that have no clock to keep."""
        verdict = self.observe(prediction)
        if verdict.sample:
            self.commit(self.learn(verdict.sample))
        return verdict

    def reset(self) -> None:
        """Back to the source model, as at the start."""
        self.guard.return_to(self.method.initial)
        self.guard.record, self.method.steps, self.loss = Record(), 0, 0.0
        for camera in self.cameras.values():
            camera.reset()
        self.changed("resets", "reset to the source")

    def rollback(self) -> None:
        if not self.settings.guard:
            raise UspError("no good state is kept while guard is false; reset returns to the source")
        self.guard.return_to(self.guard.good)
        self.changed("requested rollbacks", "returned to the last good state")

    def changed(self, kind: str, text: str, level: int = logging.INFO) -> None:
        self.revision = self._restored = self.revision + 1
        self._event(kind, f"{text} (revision {self.revision})", level)

    def _roll_back(self, reason: str, outcome: Outcome | None = None) -> None:
        self.changed("rollbacks", f"rolled back to {self.guard.failed(outcome)}: {reason}", logging.WARNING)
        self._doubted = dict.fromkeys(self.cameras, self.revision)

    def _change_weather(self, name: str) -> None:
        others = tuple(prompt_of(other) for other in self.cameras if other != name)
        self.guard.return_to({key: t for key, t in self.method.initial.items() if not key.startswith(others)})
        self.cameras[name].forget_weather()
        self.changed("weather changes", f"{name}: the weather changed; starting again from the source")

    def _event(self, kind: str, text: str, level: int = logging.WARNING) -> None:
        # Only unfit frames can come and go at the camera's rate, so only they are logged at a limited one.
        _log.log(level, "%s", text, extra={"kind": text if kind == "unfit runs" else None})
        self.counts[kind] += 1
        self.events.append(text)
