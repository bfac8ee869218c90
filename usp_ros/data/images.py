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

from usp_ros.data.classes import TRAIN_IDS
from usp_ros.errors import DataError, FrameError
from usp_ros.palette import CITYSCAPES

MAX_SIDE = 8192
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
JPEG_START = b"\xff\xd8"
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


def decode_file(content: Any, flags: int = cv2.IMREAD_UNCHANGED) -> np.ndarray:
    """Pixels as stored, in OpenCV's channel order. The size is checked from the header first."""
    with _opened(io.BytesIO(content)) as image:
        image.verify()
    if bytes(content[:2]) == JPEG_START:
        _check_jpeg_end(bytes(content))
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None:
        raise FrameError("the compressed data is damaged or truncated")
    return pixels


def encode_file(rgb: np.ndarray, suffix: str, jpeg_quality: int = 95) -> np.ndarray:
    pixels = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR) if rgb.ndim == 3 else rgb
    return cv2.imencode(suffix, pixels, [] if suffix == ".png" else [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])[1].ravel()


def verify(path: Path) -> tuple[int, int]:
    """The stored width and height, after the checks that need no decoding."""
    with _named(path), _opened(path) as image:
        image.verify()
        return image.size


def read_image(path: Path, bit_depth: int = 16) -> np.ndarray:
    """Upright RGB bytes. `bit_depth` is how many bits of a 16-bit word are filled."""
    with _named(path):
        pixels = decode_file(path.read_bytes(), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
        return cv2.cvtColor(to_8_bits(pixels, bit_depth), cv2.COLOR_BGR2RGB)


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
        ids = _palette_ids(image) if image.mode == "P" else np.array(image)
        if ids.ndim == 3:
            if ids.shape[2] >= 3 and (ids[..., :3] != ids[..., :1]).any():
                raise FrameError("this is a colour picture; a label holds one class id for each pixel")
            ids = ids[..., 0]
        if ids.max() > 255:
            raise FrameError(f"class id {ids.max()} is above 255")
        return ids.astype(np.uint8)


def palette_colours(path: Path) -> dict[int, tuple[int, ...]]:
    """The colour of each index that an indexed image uses, unless all are greys."""
    with _named(path), _opened(path) as image:
        colours = _colours(image) if image.mode == "P" else {}
        return {} if all(min(colour) == max(colour) for colour in colours.values()) else colours


def _colours(image: Image.Image) -> dict[int, tuple[int, ...]]:
    table = [*(image.getpalette() or []), *[0] * 768]
    return {index: tuple(table[3 * index : 3 * index + 3]) for index, count in enumerate(image.histogram()) if count}


def _palette_ids(image: Image.Image) -> np.ndarray:
    """Its indices are the classes, unless an optimiser has made them up for a grey or a colour picture."""
    colours, indices, street = _colours(image), np.array(image), list(CITYSCAPES.values())
    named = {index: street.index(colour) for index, colour in colours.items() if colour in street}
    if not named and all(min(colour) == max(colour) for colour in colours.values()):
        return np.array(image.convert("L"))
    if [*named] == [*named.values()] or TRAIN_IDS[[*named]].tolist() == [*named.values()]:
        return indices
    raise FrameError(
        "this is a picture in Cityscapes' colours, whose indices are not their classes; save the class ids"
    )


def _check_jpeg_end(content: bytes) -> None:
    """A decoder makes up what is missing, above all if padding follows. Segments are skipped: one may hold a JPEG."""
    at = 2
    while at + 3 < len(content) and content[at + 1] != 0xDA:
        at += (
            1 if content[at] != 0xFF or content[at + 1] == 0xFF else 2 + int.from_bytes(content[at + 2 : at + 4], "big")
        )
    if content.find(b"\xff\xd9", at) < 0:
        raise FrameError("the JPEG is truncated: it has no end")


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
