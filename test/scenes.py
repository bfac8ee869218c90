"""What happens to real cameras, drawn over the demo's 320x192 frames."""

import cv2
import numpy as np
from helpers import noisy

ROWS, COLUMNS = np.mgrid[:192, :320]
_MUD = cv2.resize(np.random.default_rng(0).uniform(0.7, 1.2, (4, 6)), (320, 192), interpolation=cv2.INTER_CUBIC)


def jpeg(image, quality=85):
    return cv2.imdecode(cv2.imencode(".jpg", image, (cv2.IMWRITE_JPEG_QUALITY, quality))[1], cv2.IMREAD_COLOR)


def wiper(image, number):
    """Across the picture in two frames of six."""
    return image if number % 6 < 4 else cv2.line(image.copy(), (160, 210), (140 * (number % 6) - 470, 0), (15,) * 3, 14)


def covered(image, where, colour):
    return np.where(where[..., None], colour, image).astype(np.uint8)


def mud(image, number):
    return noisy(_MUD[..., None] * (90, 65, 40), 1.5, number)


BLINDNESS = {
    "mud": mud,
    "compressed mud": lambda image, number: jpeg(mud(image, number), 60),
    "mist": lambda image, number: noisy(cv2.GaussianBlur(image, (0, 0), 20), 1.5, number),
    "a cap": lambda image, number: noisy(0 * image + 8, 6, number),
    "a cap at high gain": lambda image, number: noisy(0 * image + 30, 20, number),
    "black": lambda image, _: 0 * image,
    "white": lambda image, _: 0 * image + 255,
    "snow": lambda image, number: noisy(0 * image + 230, 1.5, number),
    "a finger": lambda image, number: noisy(
        (1 - np.hypot(ROWS - 96, COLUMNS - 160) / 250)[..., None] * (200, 40, 20), 2, number
    ),
    "static": lambda image, number: np.random.default_rng(number).integers(0, 256, image.shape, np.uint8),
}
POOR_SIGHT = {
    "dark": lambda image, number: noisy(0.15 * image, 2, number),
    "noisy": lambda image, number: noisy(image, 30, number),
    "thick fog": lambda image, number: noisy(0.08 * image + 200, 1, number),
    "out of focus": lambda image, _: cv2.GaussianBlur(image, (0, 0), 2),
}
# What is covered, and in which colour.
BORDERS = {
    "a thin frame": ((abs(ROWS - 95.5) > 90) | (abs(COLUMNS - 159.5) > 154), 0),
    "a letterbox": (abs(ROWS - 95.5) > 80, 16),
    "a pillar on one side": (COLUMNS < 40, 255),
    "a grey bonnet": (ROWS >= 150, 114),
    "a fisheye's corners": (np.hypot((ROWS - 95.5) / 120, (COLUMNS - 159.5) / 175) > 1, 0),
    "a rectified curve": (abs(ROWS - 95.5) > 80 + ((COLUMNS - 159.5) / 40) ** 2, 0),
    "a curved bonnet": (ROWS > 165 + ((COLUMNS - 159.5) / 35) ** 2, 40),
}
