"""What is remembered of each camera between frames."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from usp_ros.adapt.look import Look
from usp_ros.model.device import upload

_HINT_GRID = (9, 12)  # coarse, because the scene has moved on since the entropy was measured
_STUCK_AFTER = 2  # a video may hold one picture twice


@dataclass
class History:
    checksum: int = -1
    repeats: int = 0
    fault: str = ""
    waited: int = 100_000  # fit frames since the last that was learned from
    unfamiliar: int = 0  # frames in a row that did not resemble the weather
    learned: int = 0  # frames behind the weather
    weather: list[float] = field(default_factory=list)  # the mean look of the frames learned from
    thumbnail: list[list[float]] = field(default_factory=list)  # of the last of them


class Camera:
    def __init__(self, device: torch.device, ignore: np.ndarray | None) -> None:
        self.history = History()
        self.hint = torch.zeros(1, 1, *_HINT_GRID, device=device)
        self._ignore = None if ignore is None else upload(ignore, device)[None, None].float()
        self._masks: tuple[Any, Tensor | None, Tensor] | None = None

    def masks(self, frame_size: tuple[int, ...], input_size: tuple[int, ...]) -> tuple[Tensor | None, Tensor]:
        """The ignored pixels of the frame, if any, and the valid ones of the network's input."""
        if self._masks is None or self._masks[0] != (frame_size, input_size):
            ignored, valid = None, self.hint.new_ones(1, 1, *input_size)
            if self._ignore is not None:
                ignored = F.interpolate(self._ignore, frame_size, mode="nearest-exact")[0, 0] > 0
                valid -= F.adaptive_max_pool2d(self._ignore, (input_size[0], input_size[1]))
            self._masks = ((frame_size, input_size), ignored, valid)
        return self._masks[1:]

    def fault(self, look: Look) -> str:
        """Note the frame, and say what makes it unfit, if anything."""
        history = self.history
        history.repeats = history.repeats + 1 if look.checksum == history.checksum else 0
        history.checksum = look.checksum
        return look.fault or ("stuck" if history.repeats >= _STUCK_AFTER else "")

    def familiar(self, look: Look) -> bool:
        return bool(self.history.weather) and look.resembles(np.array(self.history.weather))

    def standing(self, look: Look) -> bool:
        return bool(self.history.thumbnail) and look.same_scene(np.array(self.history.thumbnail))

    def remember(self, entropy: Tensor) -> None:
        self.hint = F.adaptive_avg_pool2d(entropy, _HINT_GRID)

    def learns_from(self, look: Look) -> None:
        history = self.history
        history.learned += 1
        weather = np.array(history.weather or look.weather)
        history.weather = (weather + (look.weather - weather) * max(0.05, 1 / history.learned)).tolist()
        history.thumbnail, history.waited = look.thumbnail.tolist(), 0

    def forget_weather(self) -> None:
        self.history.weather, self.history.learned, self.history.unfamiliar = [], 0, 0

    def reset(self) -> None:
        self.history, self.hint = History(), torch.zeros_like(self.hint)

    def values(self) -> dict[str, Any]:
        return asdict(self.history)
