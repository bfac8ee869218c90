"""What a frame's pixels alone tell: whether it is fit to learn from, and which weather it resembles."""

import zlib
from dataclasses import dataclass

import cv2
import numpy as np

# How far the logarithms of black level, white level, contrast and fine detail wander within one weather.
_WEATHER_SPREAD = np.array([0.7, 0.18, 0.35, 0.7])
_GRID = (160, 96)
_BANDS = 8


@dataclass(frozen=True)
class Look:
    fault: str  # black, saturated, corrupt, or empty for a fit frame
    weather: np.ndarray  # frames of one weather differ by under 1 in every entry
    thumbnail: np.ndarray  # coarse enough to average sensor noise away
    checksum: int

    def resembles(self, weather: np.ndarray) -> bool:
        return bool(np.abs(self.weather - weather).max() <= 1)

    def same_scene(self, thumbnail: np.ndarray) -> bool:
        """True if little but noise differs, relative to the scene's own contrast."""
        return bool(np.abs(self.thumbnail - thumbnail).mean() < 0.02 * self.thumbnail.std() + 0.5)


def inspect(frame: np.ndarray) -> Look:
    pixels, neighbours = (
        cv2.resize(part, _GRID, interpolation=cv2.INTER_NEAREST)
        for part in ((frame[:, :-1], frame[:, 1:]) if frame.shape[1] > 1 else (frame, frame))
    )
    grey, beside = (cv2.cvtColor(part, cv2.COLOR_RGB2GRAY).astype(np.float32) for part in (pixels, neighbours))
    detail = np.abs(grey - beside)
    ordered = np.sort(grey, axis=None)
    darkest, tenth, brightest, peak = (float(ordered[int(share * grey.size)]) for share in (0.03, 0.1, 0.97, 0.995))
    # 16 is also the white of 12-bit data read as 16-bit.
    fault = "black" if peak <= 16 else "saturated" if tenth >= 245 else "corrupt" if _corrupt(grey, detail) else ""
    weather = np.log([darkest + 16, brightest + 16, grey.std() + 1, detail.mean() + 0.5]) / _WEATHER_SPREAD
    return Look(fault, weather, cv2.resize(grey, (20, 12), interpolation=cv2.INTER_AREA), zlib.crc32(pixels.data))


def _corrupt(grey: np.ndarray, detail: np.ndarray) -> bool:
    """A quarter of the rows are noise, or the last quarter is the flat fill that a broken transfer leaves."""
    bands, steps = grey.reshape(_BANDS, -1), detail.reshape(_BANDS, -1).mean(1)
    # Independent pixels differ from their neighbours by 1.13 deviations; in a picture, by far less.
    noise = (steps > 0.9 * bands.std(1)) & (steps > 12)
    tail = bands[-_BANDS // 4 :]
    return bool(noise.sum() >= _BANDS // 4 or (tail.min() == tail.max() and tail.max() > 16))
