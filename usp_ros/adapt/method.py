"""The interface of every method, and the student, teacher and optimiser that they share."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from usp_ros.adapt.prediction import Sample, Segmented
from usp_ros.model.network import Network
from usp_ros.model.segformer import Segformer, Weights
from usp_ros.settings import Settings

Pause = Callable[[], None] | None
PROMPT = "prompt."


def network_part(weights: Mapping[str, Tensor]) -> Weights:
    return {name: tensor for name, tensor in weights.items() if not name.startswith(PROMPT)}


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Weights:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def prompt_of(camera: str) -> str:
    return f"{PROMPT}camera.{camera}."


@torch.no_grad()
def copy_into(targets: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """In place, for the names in both, so that graphs and the optimiser keep their tensors."""
    if names := [name for name in targets if name in values]:
        torch._foreach_copy_([targets[name] for name in names], [values[name] for name in names])


@torch.no_grad()
def move_towards(targets: Mapping[str, Tensor], goals: Mapping[str, Tensor], share: float) -> None:
    if targets and share:
        torch._foreach_lerp_(list(targets.values()), [goals[name] for name in targets], share)


class Served:
    """The low-precision copy that `predict` reads. Learning fills a second one, which replaces it between frames."""

    def __init__(self, network: Network, weights: Weights) -> None:
        self._network, self.learned = network, weights
        with torch.no_grad():
            lowered = self._lowered(network.dtype)
            # Packed tensors are replaced whole. The others keep their addresses, which a CUDA graph needs.
            self._packed = network.source.kernels.pack(network_part(lowered), network.dtype)
            self.weights, self._staged = (
                {name: tensor.clone() for name, tensor in lowered.items() if name not in self._packed} for _ in range(2)
            )
        self.segmenter = network.segmenter(network_part(self.weights) | self._packed)

    @torch.no_grad()
    def stage(self) -> None:
        lowered = self._lowered(torch.float32)
        copy_into(self._staged, lowered)
        self._packed = self.segmenter.kernels.pack(network_part(lowered), self._network.dtype)

    def publish(self) -> None:
        copy_into(self.weights, self._staged)
        self.segmenter.weights.update(self._packed)

    def _lowered(self, dtype: torch.dtype) -> Weights:
        prompts = prefixed(PROMPT, under(PROMPT, self.learned))
        return self._network.lower(network_part(self.learned), dtype) | prompts


class Method:
    """The frozen model as it stands; a method that learns names its tensors and overrides `predict` and `learn`."""

    capturable = False  # whether a step draws no random numbers, and so may be a CUDA graph

    def __init__(self, network: Network, settings: Settings, cameras: Sequence[str]) -> None:
        self.network, self.settings, self.cameras = network, settings, cameras
        self.steps = 0
        self.initial: Weights = {}
        self.student: Weights = {}
        self.teacher: Weights = {}
        self.memory: Weights = {}  # other state, which starts at zero
        self.served: list[Served] = []
        self._moments: dict[str, Weights] = {}
        self._rates = [torch.zeros((), device=network.device) for _ in ("network", "prompt")]
        self.prepare()

    def prepare(self) -> None:
        """Call `train`, `follow` and `serve`."""

    def predict(self, images: Tensor, cameras: Sequence[str], hints: Tensor) -> Segmented:
        """Segment images in 0..1 and change nothing. `hints` is each camera's previous entropy."""
        return Segmented(self.segment(self.network.source, images), hints)

    def learn(self, sample: Sample, pause: Pause) -> Tensor:
        """Take one step, and return its loss."""
        raise NotImplementedError

    def segment(self, segmenter: Segformer, images: Tensor) -> Tensor:
        return self.network.logits(segmenter, self.network.normalise(images))

    def train(self, learns: Callable[[str], bool], prompts: Weights | None = None) -> None:
        """Make the student from the network's tensors that `learns` picks, and from `prompts`."""
        chosen = {name: t for name, t in self.network.weights.items() if learns(name) and ".running_" not in name}
        extras = {name: tensor.to(self.network.device) for name, tensor in (prompts or {}).items()}
        self.initial = chosen | extras
        self.student = {name: tensor.clone().requires_grad_() for name, tensor in self.initial.items()}
        groups = [
            {"params": [self.student[name] for name in names], "lr": rate}
            for names, rate in zip((chosen, extras), self._rates, strict=True)
        ]
        cuda = self.network.device.type == "cuda"
        self._optimiser = torch.optim.Adam(groups, betas=(self.settings.adam_beta1, 0.999), fused=True, capturable=cuda)
        self._scaler = torch.amp.GradScaler(self.network.device.type, 1024, enabled=self.network.precision == "fp16")
        # Made now rather than at the first step, so that the state always has the same tensors.
        for name, weight in self.student.items():
            moments = {kind: torch.zeros_like(weight) for kind in ("exp_avg", "exp_avg_sq")}
            self._moments[name] = self._optimiser.state[weight] = moments | {"step": weight.new_zeros(())}
        self.set_rates(self.settings.learning_rate, self.settings.prompt_learning_rate)

    def follow(self, names: Iterable[str]) -> None:
        """Give the teacher its own average of these tensors."""
        self.teacher = {name: self.initial[name].clone() for name in names}

    def serve(self, weights: Weights) -> Served:
        self.served.append(Served(self.network, weights))
        return self.served[-1]

    def set_rates(self, network: float, prompt: float) -> None:
        self._rates[0].fill_(network)
        self._rates[1].fill_(prompt)

    def descend(self, loss: Tensor) -> Tensor:
        """One Adam step on whatever the loss reaches, so another camera's prompt stays as it is."""
        try:
            self._scaler.scale(loss).backward()
            self._scaler.step(self._optimiser)
            self._scaler.update()
        finally:
            self._optimiser.zero_grad()
        return loss.detach()

    def update_teacher(self) -> None:
        """Eq. 6."""
        move_towards(self.teacher, self.student, 1 - self.settings.teacher_momentum)

    def generator(self, purpose: int = 0) -> torch.Generator:
        """Fresh for each step, so that the seed and the step count are the whole random state."""
        return torch.Generator().manual_seed((self.settings.seed * 1_000_003 + self.steps) * 4 + purpose)

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        """Set student and teacher to `weights`, forget the momentum that led away from them, and serve them."""
        copy_into(self.student, weights)
        copy_into(self.teacher, weights)
        for tensor in (*self.memory.values(), *(t for name in weights for t in self._moments[name].values())):
            tensor.zero_()
        self.refresh()

    def refresh(self) -> None:
        for served in self.served:
            served.stage()
            served.publish()

    def tensors(self) -> Weights:
        """Everything that learning changes."""
        moments = {f"{kind}.{name}": t for name, state in self._moments.items() for kind, t in state.items()}
        parts = {"student.": self.student, "teacher.": self.teacher, "adam.": moments, "memory.": self.memory}
        return {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}
