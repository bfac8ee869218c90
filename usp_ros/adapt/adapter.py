"""The one object that the node, the API and every command drive.

A frame goes through `predict`, `observe`, `apply`, `learn` and `commit`. `learn` may run on another thread while
`predict` and `observe` go on. Everything else that changes what is learned needs that thread to be idle.
"""

import logging
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from usp_ros.adapt.camera import Camera
from usp_ros.adapt.events import Event, Kind, Snapshot
from usp_ros.adapt.guard import Guard, Outcome, Record
from usp_ros.adapt.learned import Learned
from usp_ros.adapt.methods import METHODS
from usp_ros.adapt.prediction import Prediction, Sample
from usp_ros.adapt.predictor import Predictor
from usp_ros.errors import SettingError, UspError
from usp_ros.model.checkpoint import load_checkpoint
from usp_ros.model.graphs import Graphs
from usp_ros.model.network import Network
from usp_ros.model.segmenter import Pause
from usp_ros.settings import Settings

_log = logging.getLogger(__name__)
# Fewer unfamiliar frames than this are a passing lorry or a bridge, and cost nothing that was learned.
_WEATHER_CHANGE_FRAMES = 3
_NOT_FINITE = "the adapted model's output is not finite"


class Remedy(Enum):
    ROLL_BACK = auto()
    START_OVER = auto()


@dataclass(frozen=True)
class Decision:
    """What should follow from a frame. `apply` returns what did."""

    distrust: str = ""  # why its mask should not be relied on
    remedy: Remedy | None = None  # it needs the learning thread to be idle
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
        if len(set(cameras)) < len(cameras):
            raise SettingError(f"cameras names one camera twice: {', '.join(cameras)}")
        self.network = network
        self.method = METHODS[settings.method](network, settings, cameras)
        self.trainer, self.guard = self.method.trainer, Guard(self.method)
        self.cameras = {name: Camera(network.device, (ignore or {}).get(name)) for name in cameras}
        self.revision = 0
        self._restored = 0  # the revision of the last reset, rollback or load
        self.loss = 0.0
        self.counts: Counter[str] = Counter()
        self.events: deque[Event] = deque(maxlen=64)  # for the caller to take
        self._predictor = Predictor(self.method, self.cameras)
        self._doubted: dict[str, int] = {}  # by camera, the revision that a rollback made
        self.graphs = Graphs("learning", network.capture if self.method.capturable else None, self.trainer.tensors)

    @property
    def settings(self) -> Settings:
        return self.method.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        """Only the settings that are declared live may differ."""
        self.method.settings = settings

    def snapshot(self) -> Snapshot:
        counts = MappingProxyType(dict(self.counts))
        return Snapshot(self.settings, self.revision, self.trainer.steps, self.loss, self.guard.rates()[0], counts)

    def predict(self, frames: Mapping[str, np.ndarray], *, source_only: bool = False) -> list[Prediction]:
        """Segment one RGB frame for each named camera. Changes nothing."""
        return self._predictor(frames, self.revision, source_only)

    def observe(self, prediction: Prediction) -> Decision:
        """Note a published frame in its camera's history, and decide what should follow."""
        name, look, settings = prediction.camera, prediction.look, self.settings
        camera, history = self.cameras[name], self.cameras[name].history
        decision = Decision()
        # In shadow mode the mask is the source's, whatever becomes of the adapted model.
        doubted = name in self._doubted and not prediction.shadow
        if prediction.revision >= self._doubted.get(name, 0):
            self._doubted.pop(name, None)
        if not prediction.finite:
            distrust = "" if prediction.shadow else f"{_NOT_FINITE}; this is the source's mask"
            return replace(decision, distrust=distrust, remedy=Remedy.ROLL_BACK)
        if doubted:
            decision = replace(decision, distrust="the model has just been rolled back")
        if fault := camera.fault(look):
            decision = replace(decision, distrust=f"the frame is {fault}")
            self.counts[f"{fault} frames"] += 1
            if fault != history.fault:
                self._event(Kind.UNFIT, f"{name}: frames are {fault}")
        history.fault = fault
        if settings.mode == "frozen" or not self.trainer.served or (fault and settings.guard):
            return decision

        adapted = prediction.shadow or prediction
        camera.remember(adapted.entropy)
        history.waited += 1
        if settings.weather_reset and history.weather and not camera.familiar(look):
            history.unfamiliar += 1
            if history.unfamiliar < _WEATHER_CHANGE_FRAMES:
                return decision
            decision = replace(decision, remedy=Remedy.START_OVER)
        else:
            history.unfamiliar = 0
        if history.waited < settings.learn_every or (settings.guard and camera.standing(look)):
            return decision
        return replace(decision, sample=adapted.sample)

    def apply(self, prediction: Prediction, decision: Decision, *, idle: bool = True, room: bool = True) -> Decision:
        """Carry a decision out, as far as the learning thread is `idle` and has `room` for a sample."""
        sample = decision.sample
        if prediction.revision < self._restored or (decision.remedy and not idle):
            return replace(decision, remedy=None, sample=None)
        if decision.remedy is Remedy.ROLL_BACK:
            self._roll_back(_NOT_FINITE)
        elif decision.remedy is Remedy.START_OVER:
            self._change_weather(prediction.camera)
            # An unfamiliar frame was segmented by the source, which is where learning now starts.
            sample = sample and replace(sample, revision=self.revision)
        if sample and not room:
            return replace(decision, sample=None, shed=True)
        if sample:
            self.cameras[prediction.camera].learns_from(prediction.look)
        return replace(decision, sample=sample)

    @torch.enable_grad()
    def learn(self, sample: Sample, pause: Pause = None) -> Outcome | None:
        """One step, which masks see only after `commit`. `pause` is called often, and may wait or raise.

        A sample from weights that have since been replaced teaches nothing.
        """
        if sample.revision < self._restored:
            return None

        def step(image: Tensor, logits: Tensor, hint: Tensor, valid: Tensor) -> tuple[Tensor, ...]:
            loss = self.method.learn(replace(sample, image=image, logits=logits, hint=hint, valid=valid), pause)
            self.trainer.stage()
            return loss, self.guard.drift()

        self.trainer.set_rates(*self.guard.rates())
        collapsed, before = self.guard.collapsed(sample, pause), self.guard.probe(sample, pause)
        numbers = self.graphs.run(sample.camera, step, sample.image, sample.logits, sample.hint, sample.valid)
        loss, drift = torch.stack(numbers).tolist()
        # No pause from here on: the step has been taken, and must reach `commit`.
        after = self.guard.probe(sample, None)
        stride = 0.0 if before is None or after is None else float((after - before).abs().sum(1).mean() / 2)
        return Outcome(loss, drift, collapsed, stride)

    def commit(self, outcome: Outcome) -> None:
        """Between frames: publish the step's weights, or go back."""
        self.trainer.steps += 1
        if objection := self.guard.objection(outcome):
            self._roll_back(objection, outcome)
        elif self.guard.shorten_stride(outcome):
            rate = self.guard.rates()[0]
            self.changed(Kind.RATE_REDUCTION, f"the first step went too far; the learning rate is now {rate:.2g}")
        else:
            self.trainer.publish()
            self.guard.passed()
            self.loss = outcome.loss
            self.revision += 1

    def follow_up(self, prediction: Prediction) -> Decision:
        """All that follows a prediction, at once, for callers that have no clock to keep."""
        decision = self.apply(prediction, self.observe(prediction))
        if decision.sample and (outcome := self.learn(decision.sample)):
            self.commit(outcome)
        return decision

    def reset(self) -> None:
        """Back to the source model, as at the start."""
        self.guard.return_to(self.trainer.initial)
        self.guard.record, self.trainer.steps, self.loss, self._doubted = Record(), 0, 0.0, {}
        for camera in self.cameras.values():
            camera.reset()
        self.changed(Kind.RESET, "reset to the source")

    def rollback(self) -> None:
        if not self.settings.guard:
            raise UspError("no good state is kept while guard is false; reset returns to the source")
        self.guard.return_to(self.guard.good)
        self.changed(Kind.REQUESTED_ROLLBACK, "returned to the last good state")

    def changed(self, kind: Kind, text: str) -> None:
        self.revision = self._restored = self.revision + 1
        self._event(kind, text)

    def _roll_back(self, reason: str, outcome: Outcome | None = None) -> None:
        self.changed(Kind.ROLLBACK, f"rolled back to {self.guard.failed(outcome)}: {reason}")
        self._doubted = dict.fromkeys(self.cameras, self.revision)

    def _change_weather(self, name: str) -> None:
        initial = self.trainer.initial
        self.guard.return_to(Learned(initial.network, initial.prompt) | initial.of(name))
        self.cameras[name].forget_weather()
        self.changed(Kind.WEATHER_CHANGE, f"{name}: the weather changed; starting again from the source")

    def _event(self, kind: Kind, text: str) -> None:
        self.events.append(Event(kind, text, self.revision))
        self.counts[kind.value] += 1
        # Only unfit frames can come and go at the camera's rate, so only they are logged at a limited one.
        level = logging.WARNING if kind in (Kind.UNFIT, Kind.ROLLBACK) else logging.INFO
        _log.log(level, "%s", self.events[-1], extra={"kind": text if kind is Kind.UNFIT else None})
