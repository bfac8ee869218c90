"""Image files, on disk or inside a message, and the limit on their size."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from usp_ros.errors import DataError, FrameError

MAX_SIDE = 8192
SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_FORMATS = ["PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM"]

# A bad file gets one message of ours, not a stream of theirs at the camera's rate.
warnings.filterwarnings("ignore", module="PIL")


def check_size(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise FrameError(f"the frame is empty ({width}x{height})")
    if max(width, height) > MAX_SIDE:
        raise FrameError(f"the frame is {width}x{height}, above the limit of {MAX_SIDE}x{MAX_SIDE}")


def to_8_bits(pixels: np.ndarray, bit_depth: int = 16) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype != np.uint16:
        raise FrameError(f"pixels of type {pixels.dtype} are not a camera picture")
    return cv2.convertScaleAbs(pixels, alpha=255 / (2**bit_depth - 1))


def decode_file(content: Any) -> np.ndarray:
    """Pixels as stored, in OpenCV's channel order. The size is checked from the header first."""
    with _opened(io.BytesIO(content)) as image:
        image.verify()
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise FrameError("the compressed data is damaged or truncated")
    return pixels


def encode_file(rgb: np.ndarray, suffix: str) -> np.ndarray:
    pixels = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR) if rgb.ndim == 3 else rgb
    return cv2.imencode(suffix, pixels)[1].ravel()


def verify(path: Path) -> tuple[int, int]:
    """The stored width and height, after the checks that need no decoding."""
    with _named(path), _opened(path) as image:
        image.verify()
        return image.size


def read_image(path: Path) -> np.ndarray:
    with _named(path), _opened(path) as image:
        return rgb_of(ImageOps.exif_transpose(image))


def rgb_of(image: Image.Image) -> np.ndarray:
    if image.mode == "F":
        raise FrameError("an image of floats has no known range; scale it to 0..255 and convert it to bytes")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip
        return cv2.cvtColor(to_8_bits(np.array(image).astype(np.uint16)), cv2.COLOR_GRAY2RGB)
    return np.array(image.convert("RGB"))


def read_ignore_mask(path: Path) -> np.ndarray:
    """True where the image is white, or is 1 if that is its highest value, or is painted on a transparent ground."""
    with _named(path), _opened(path) as image:
        upright = ImageOps.exif_transpose(image)
        wide = upright.mode.startswith(("I", "F"))
        pixels = np.array(upright if wide else upright.convert("RGBA"))
        levels = pixels if wide else pixels[..., :3].max(2)
        if not wide and (alpha := pixels[..., 3]).min() < alpha.max():
            painted = alpha > alpha.max() / 2
            # Paint of one colour, black too, marks the pixels. Black and white paint is a mask in its own right.
            return painted & (levels > 127) if np.ptp(levels[painted]) > 127 else painted
        # In a dark JPEG, a few levels are the codec's and no mark.
        return levels > max(levels.max() / 2, 16 * (image.format == "JPEG"))


def read_ids(path: Path) -> np.ndarray:
    """Class ids from a grey or palette image."""
    with _named(path), _opened(path) as image:
        ids = np.array(image)
        if ids.ndim == 3:
            if ids.shape[2] >= 3 and (ids[..., :3] != ids[..., :1]).any():
                raise FrameError("this is a colour picture; a label holds one class id for each pixel")
            ids = ids[..., 0]
        if ids.max() > 255:
            raise FrameError(f"class id {ids.max()} is above 255")
        return ids.astype(np.uint8)


@contextmanager
def _opened(source: Path | io.BytesIO) -> Iterator[Image.Image]:
    try:
        with Image.open(source, formats=_FORMATS) as image:
            check_size(*image.size)
            yield image
    except Image.DecompressionBombError as error:
        raise FrameError(f"the frame claims a size above the limit of {MAX_SIDE}x{MAX_SIDE}") from error
    except Image.UnidentifiedImageError as error:
        raise FrameError(f"the data is not an image in any of {', '.join(_FORMATS)}") from error
    except (OSError, SyntaxError, ValueError, IndexError) as error:
        raise FrameError(f"the image cannot be read: {error}") from error


@contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except FrameError as error:
        raise DataError(f"{path}: {error}") from error
