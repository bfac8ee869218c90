"""One picture of the demo's video: frozen beside adapted, their running scores, the camera, the prompt and a legend."""

from collections import deque
from collections.abc import Sequence

import cv2
import numpy as np

from usp_ros.bench.metrics import Confusion
from usp_ros.data.classes import Matching
from usp_ros.palette import palette

_SIZE, _PANEL, _SMALL = (720, 1280), (636, 382), (316, 190)
_COLOURS = {"frozen": (255, 170, 60), "adapted": (90, 200, 255)}
_WHITE, _GREY, _GROUND = (240, 240, 240), (160, 168, 176), 24
_CHART = (680, 500, 585, 160)  # left, top, width and height
_WINDOW = 5  # frames behind each score


class DemoPicture:
    def __init__(self, caption: str, classes: Sequence[str], matching: Matching | None, frames: int) -> None:
        self._matching, self._frames, self._palette = matching, frames, palette(classes)
        self._recent: deque[list[Confusion]] = deque(maxlen=_WINDOW)
        self._scores: list[tuple[int, list[float]]] = []
        self._index, self._condition = -1, ""
        self._ground = np.full((*_SIZE, 3), _GROUND, np.uint8)
        _write(self._ground, caption[:110], 300, 28, _GREY)
        for left, text in ((4, "camera"), (324, "the learned prompt; grey is no change")):
            _write(self._ground, text, left, 478, _GREY, 0.45)
        left, width = 6, 0
        for number, (name, colour) in enumerate(zip(classes[:24], self._palette.tolist(), strict=False)):
            top, width = 686 + 17 * (number % 2), max(width, 24 + 8 * len(name[:14]))
            cv2.rectangle(self._ground, (left, top), (left + 12, top + 12), colour, -1)
            _write(self._ground, name[:14], left + 17, top + 11, _WHITE, 0.45)
            left, width = (left + width, 0) if number % 2 else (left, width)
        if matching:
            left, top, width, height = _CHART
            _write(self._ground, f"mIoU of the last {_WINDOW} frames", left, 478, _GREY, 0.45)
            for score in (0, 50, 100):
                row = top + height - score * height // 100
                cv2.line(self._ground, (left, row), (left + width, row), (60, 64, 70))
                _write(self._ground, f"{score:3}", left - 30, row + 4, _GREY, 0.4)

    def next(
        self,
        condition: str,
        image: np.ndarray,
        masks: Sequence[np.ndarray],
        prompt: np.ndarray,
        label: np.ndarray | None,
    ) -> np.ndarray:
        self._index += 1
        if condition != self._condition:
            self._begin(condition)
        if self._matching and label is not None:
            self._score(self._matching, masks, label)
        picture = self._ground.copy()
        _write(picture, condition[:18], 6, 30, _WHITE, 0.95, 2)
        for side, ((title, colour), mask) in enumerate(zip(_COLOURS.items(), masks, strict=True)):
            score = f"  {self._scores[-1][1][side]:.0f} mIoU" if self._scores else ""
            _write(picture, f"{title}{score}", 6 + 642 * side, 66, colour, 0.8, 2)
            _place(picture, image // 2 + self._palette[mask] // 2, 2 + 640 * side, 76, _PANEL)
            points = [(self._column(n), round(_CHART[1] + _CHART[3] * (1 - s[side] / 100))) for n, s in self._scores]
            cv2.polylines(picture, [np.array(points, np.int32).reshape(-1, 2)], False, colour, 2, cv2.LINE_AA)
        for left, panel in ((2, image), (322, prompt)):
            _place(picture, panel, left, 486, _SMALL)
        return picture

    def _begin(self, condition: str) -> None:
        self._condition = condition
        self._recent.clear()
        if self._matching:
            column, (_, top, _, height) = self._column(self._index), _CHART
            cv2.line(self._ground, (column, top), (column, top + height), (60, 64, 70))
            _write(self._ground, condition[:10], column + 3, top + height + 14, _GREY, 0.4)

    def _score(self, matching: Matching, masks: Sequence[np.ndarray], label: np.ndarray) -> None:
        self._recent.append([Confusion(matching) for _ in masks])
        totals = [Confusion(matching) for _ in masks]
        for side, (total, mask) in enumerate(zip(totals, masks, strict=True)):
            self._recent[-1][side].add(mask, label)
            for frame in self._recent:
                total.merge(frame[side])
        self._scores.append((self._index, [total.scores()["miou"] or 0.0 for total in totals]))

    def _column(self, index: int) -> int:
        return _CHART[0] + index * _CHART[2] // self._frames


def _place(picture: np.ndarray, panel: np.ndarray, left: int, top: int, box: tuple[int, int]) -> None:
    scale = min(box[0] / panel.shape[1], box[1] / panel.shape[0])
    width, height = (max(1, int(scale * side)) for side in panel.shape[1::-1])
    how = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    picture[top : top + height, left : left + width] = cv2.resize(panel, (width, height), interpolation=how)


def _write(
    picture: np.ndarray, text: str, left: int, baseline: int, colour: Sequence[int], size: float = 0.5, weight: int = 1
) -> None:
    cv2.putText(picture, text, (left, baseline), cv2.FONT_HERSHEY_SIMPLEX, size, colour, weight, cv2.LINE_AA)
