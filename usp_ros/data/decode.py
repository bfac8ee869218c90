"""Image and CompressedImage messages, from rclpy or from a bag, to 8-bit RGB."""

import re
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from usp_ros.data.images import JPEG_START, check_size, decode_file, to_8_bits
from usp_ros.errors import FrameError

# Layout: channels, and the conversion to RGB. OpenCV names a Bayer pattern from its second row and column.
_LAYOUTS = {
    "rgb": (3, None),
    "bgr": (3, cv2.COLOR_BGR2RGB),
    "rgba": (4, cv2.COLOR_RGBA2RGB),
    "bgra": (4, cv2.COLOR_BGRA2RGB),
    "mono": (1, cv2.COLOR_GRAY2RGB),
    "bayer_rggb": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg": (1, cv2.COLOR_BayerGB2RGB),
}
_ENCODINGS = {f"{layout}{bits}": (layout, bits // 8) for layout in _LAYOUTS for bits in (8, 16)}
_ALIASES = {"8UC1": "mono8", "8UC3": "bgr8", "8UC4": "bgra8", "16UC3": "bgr16", "16UC4": "bgra16"}
_PACKED_YUV = {
    "yuv422": cv2.COLOR_YUV2RGB_UYVY,
    "uyvy": cv2.COLOR_YUV2RGB_UYVY,
    "yuv422_yuy2": cv2.COLOR_YUV2RGB_YUY2,
    "yuyv": cv2.COLOR_YUV2RGB_YUY2,
}
LIVE_VIDEO_REMEDY = (
    "That is decoded only from bags. Live, take a raw or JPEG topic, as image_transport's republish gives"
)
_CODECS = {"h264": r"[hx]\.?264|avc", "hevc": r"[hx]\.?265|hevc"}
_PLANAR_YUV = {"nv12": cv2.COLOR_YUV2RGB_NV12, "nv21": cv2.COLOR_YUV2RGB_NV21}


Unpack = Callable[[Any], np.ndarray] | None


def decode(message: Any, bit_depth: int = 16, unpack: Unpack = None) -> np.ndarray:
    """`bit_depth` is how many bits of a 16-bit word the camera fills. `unpack` is cv_bridge, in the node."""
    if codec := video_codec(message):
        raise FrameError(f"the camera sends {codec} video. {LIVE_VIDEO_REMEDY}")
    try:
        return _compressed(message, bit_depth) if hasattr(message, "format") else _raw(message, bit_depth, unpack)
    except cv2.error as error:
        raise FrameError(f"OpenCV cannot convert the frame: {error.err}") from error


def decode_mask(message: Any) -> np.ndarray:
    """Class ids from a one-channel message."""
    if hasattr(message, "format"):
        ids = decode_file(message.data)
    elif message.encoding in ("mono8", "8UC1"):
        check_size(message.width, message.height)
        ids = _rows(message, message.height, message.width)
    else:
        raise FrameError(f"class ids must be mono8, not '{message.encoding}'")
    if ids.ndim != 2 or ids.dtype != np.uint8:
        raise FrameError("class ids must be one 8-bit channel")
    return ids


def video_codec(message: Any) -> str:
    """FFmpeg's name for the codec of a video packet, and nothing for a still picture."""
    named = getattr(message, "format", getattr(message, "encoding", "")).lower()
    for codec, pattern in _CODECS.items():
        if re.search(pattern, named):
            return codec
    is_packet = message is not None and not hasattr(message, "step") and "Image" not in type(message).__name__
    return (named.partition(";")[0] or "unnamed") if is_packet else ""


def is_depth(message: Any, topic: str) -> bool:
    named = getattr(message, "format", getattr(message, "encoding", ""))
    return (
        named.startswith(("16UC1", "32FC1"))
        or "compressedDepth" in named
        or ("mono16" in named and "depth" in topic.lower())
    )


def has_16_bit_words(message: Any) -> bool:
    return "16" in (message.format if hasattr(message, "format") else message.encoding)


def _raw(message: Any, bit_depth: int, unpack: Unpack) -> np.ndarray:
    height, width = message.height, message.width
    check_size(width, height)
    encoding = _ALIASES.get(message.encoding, message.encoding)
    if encoding in _PACKED_YUV or encoding in _PLANAR_YUV or encoding == "nv24":
        return _yuv(message)
    if encoding not in _ENCODINGS:
        kind = "a depth image, not a camera picture" if encoding in ("16UC1", "32FC1") else "not supported"
        raise FrameError(f"encoding {encoding[:40]!r} is {kind}; use a colour, mono, YUV or Bayer encoding")
    layout, word = _ENCODINGS[encoding]
    rows = _rows(message, height, width * _LAYOUTS[layout][0] * word)
    if unpack and word == 1 and message.step == rows.shape[1] and not message.is_bigendian:
        # cv_bridge is right for packed bytes only: its builds mishandle padding, 16-bit words or NumPy 2.
        pixels = unpack(message)
    else:
        words = np.ascontiguousarray(rows).view(f"{'>' if message.is_bigendian else '<'}u{word}")
        pixels = words.astype(f"=u{word}", copy=False).reshape(height, width, -1)
    return _to_rgb(pixels, layout, bit_depth)


def _rows(message: Any, count: int, length: int) -> np.ndarray:
    """The `count` rows of `length` bytes, without their padding."""
    step = message.step or length
    if step < length:
        raise FrameError(f"step is {message.step}, but a row of {message.width} pixels takes {length} bytes")
    if len(message.data) < count * step:
        raise FrameError(f"the frame is truncated: {len(message.data)} bytes of {count * step}")
    if len(message.data) > count * step:  # its rows may really be longer, and would be read sheared
        raise FrameError(f"the frame has {len(message.data)} bytes, but its height and step make {count * step}")
    return np.frombuffer(message.data, np.uint8).reshape(count, -1)[:, :length]


def _yuv(message: Any) -> np.ndarray:
    height, width, encoding = message.height, message.width, message.encoding
    if encoding == "nv24":
        # OpenCV has no 4:4:4 video-range conversion, so write each pixel as a 4:2:2 pair.
        luma = _rows(message, 3 * height, width)[:height]
        chroma = np.frombuffer(message.data, np.uint8)[len(message.data) // 3 :]
        pairs = np.dstack([luma.repeat(2, axis=1), chroma.reshape(height, -1)[:, : 2 * width]])
        return np.ascontiguousarray(cv2.cvtColor(pairs, cv2.COLOR_YUV2RGB_YUY2)[:, ::2])
    if width % 2 or (encoding in _PLANAR_YUV and height % 2):
        raise FrameError(f"{encoding} cannot have the odd size {width}x{height}")
    if encoding in _PLANAR_YUV:
        return cv2.cvtColor(_rows(message, height * 3 // 2, width), _PLANAR_YUV[encoding])
    return cv2.cvtColor(_rows(message, height, 2 * width).reshape(height, width, 2), _PACKED_YUV[encoding])


def _compressed(message: Any, bit_depth: int) -> np.ndarray:
    if "compressedDepth" in message.format:
        raise FrameError("the frame is a compressed depth image, not a camera picture")
    pixels = decode_file(message.data)
    channels = 1 if pixels.ndim == 2 else pixels.shape[2]
    layout = {1: "mono", 3: "bgr", 4: "bgra"}[channels]
    # image_transport writes "ORIGINAL; CODEC compressed STORED", and leaves STORED out for a Bayer mosaic.
    original, _, rest = message.format.partition(";")
    stored = rest.partition("compressed")[2].strip() or (original.strip() if channels == 1 else "")
    # A JPEG file has its own colour order. Publishers that write rgb8 there mean the picture that went in.
    own_order = channels == 3 and bytes(message.data[:2]) == JPEG_START
    if not own_order and stored in _ENCODINGS and _LAYOUTS[_ENCODINGS[stored][0]][0] == channels:
        layout = _ENCODINGS[stored][0]
    return _to_rgb(pixels, layout, bit_depth)


def _to_rgb(pixels: np.ndarray, layout: str, bit_depth: int) -> np.ndarray:
    pixels, conversion = to_8_bits(pixels, bit_depth), _LAYOUTS[layout][1]
    return pixels if conversion is None else cv2.cvtColor(pixels, conversion)
