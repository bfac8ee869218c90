"""Class colours, and pictures made of other pictures."""

import colorsys
from collections.abc import Mapping, Sequence

import cv2
import numpy as np

CITYSCAPES = {
    "road": (128, 64, 128),
    "sidewalk": (244, 35, 232),
    "building": (70, 70, 70),
    "wall": (102, 102, 156),
    "fence": (190, 153, 153),
    "pole": (153, 153, 153),
    "traffic light": (250, 170, 30),
    "traffic sign": (220, 220, 0),
    "vegetation": (107, 142, 35),
    "terrain": (152, 251, 152),
    "sky": (70, 130, 180),
    "person": (220, 20, 60),
    "rider": (255, 0, 0),
    "car": (0, 0, 142),
    "truck": (0, 0, 70),
    "bus": (0, 60, 100),
    "train": (0, 80, 100),
    "motorcycle": (0, 0, 230),
    "bicycle": (119, 11, 32),
}
_MERGED = {"drivable": CITYSCAPES["road"], "vehicle": CITYSCAPES["car"], "other": CITYSCAPES["building"]}


def palette(labels: Sequence[str]) -> np.ndarray:
    """(256, 3) colours: Cityscapes' for its class names, well-spread hues for others, black for no class."""
    colours = np.zeros((256, 3), np.uint8)
    for index, name in enumerate(labels):
        spread = [round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.75, 0.95 - index % 3 * 0.2)]
        colours[index] = CITYSCAPES.get(name.lower(), spread)
        if (merged := _MERGED.get(name.lower())) and merged not in map(CITYSCAPES.get, map(str.lower, labels)):
            colours[index] = merged
    return colours


def legend(labels: Sequence[str]) -> np.ndarray:
    rows = min(len(labels), 25)
    picture = np.full((22 * rows, 190 * -(-len(labels) // rows), 3), 32, np.uint8)
    for index, (name, colour) in enumerate(zip(labels, palette(labels), strict=False)):
        left, top = 190 * (index // rows), 22 * (index % rows)
        picture[top + 3 : top + 19, left + 4 : left + 28] = colour
        _write(picture, f"{index} {name}"[:20], left + 34, top + 16)
    return picture


def mosaic(panels: Mapping[str, np.ndarray], columns: int, width: int = 640) -> np.ndarray:
    """Captioned RGB panels in a full grid, each `width` pixels wide."""
    first = next(iter(panels.values()))
    size = (width, max(1, round(width * first.shape[0] / first.shape[1])))
    tiles = []
    for caption, panel in panels.items():
        bar = np.full((22, width, 3), 32, np.uint8)
        _write(bar, caption, 6, 16)
        tiles.append(np.vstack([bar, cv2.resize(panel, size, interpolation=cv2.INTER_AREA)]))
    return np.vstack([np.hstack(tiles[start : start + columns]) for start in range(0, len(tiles), columns)])


def _write(picture: np.ndarray, text: str, left: int, baseline: int) -> None:
    cv2.putText(picture, text, (left, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.48, (255, 255, 255), 1, cv2.LINE_AA)
