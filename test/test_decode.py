import array
import contextlib
import struct
import zlib

import cv2
import numpy as np
import pytest
from cv_bridge import CvBridge
from encodings_of import COLOUR, compressed, raw
from sensor_msgs.msg import CompressedImage, Image

from usp_ros.data.decode import decode
from usp_ros.errors import FrameError

COLOURS = np.array([[(220, 20, 30), (10, 200, 40)], [(30, 60, 230), (128, 128, 128)]], np.uint8)
PATCHES = COLOURS.repeat(16, axis=0).repeat(16, axis=1)


def assert_patches(image, tolerance=2):
    assert image.shape == PATCHES.shape and image.dtype == np.uint8
    assert np.abs(image[8::16, 8::16].astype(int) - COLOURS).max() <= tolerance


@pytest.mark.parametrize("encoding", COLOUR)
@pytest.mark.parametrize(("padding", "big_endian"), [(0, False), (5, False), (0, True), (3, True)])
def test_a_red_patch_stays_red(encoding, padding, big_endian):
    message = raw(PATCHES, encoding, padding, big_endian)
    assert_patches(decode(message))
    assert np.array_equal(decode(message, unpack=CvBridge().imgmsg_to_cv2), decode(message))


@pytest.mark.parametrize(("encoding", "bits"), [("mono8", 8), ("mono16", 16), ("mono16", 12), ("mono16", 10)])
def test_grey_keeps_every_level(encoding, bits):
    ramp = np.arange(256, dtype=np.uint8).reshape(8, 32, 1).repeat(3, axis=2)
    assert np.array_equal(decode(raw(ramp, encoding, big_endian=bits == 12, bits=bits), bits), ramp)


@pytest.mark.parametrize(
    ("codec", "declared"),
    [
        ("jpeg", "jpeg"),
        ("png", "png"),
        ("jpeg", "rgb8; jpeg compressed bgr8"),
        ("jpeg", ""),
        ("png", "jpeg"),
        ("jpeg", "rgb8; jpeg compressed rgb8"),
    ],
)
def test_compressed(codec, declared):
    assert_patches(decode(compressed(PATCHES, codec, declared)), 4)


def test_compressed_in_the_publishers_own_layout():
    mosaic = np.frombuffer(raw(PATCHES, "bayer_grbg8").data, np.uint8).reshape(32, 32)
    assert_patches(decode(compressed(mosaic, "png", "bayer_grbg8; png compressed ")))
    assert_patches(decode(compressed(PATCHES[..., ::-1], "png", "rgb8; png compressed rgb8")))


@pytest.mark.parametrize("encoding", COLOUR)
def test_a_step_of_zero_is_packed_rows(encoding):
    assert_patches(decode(changed(raw(PATCHES, encoding), step=0)))


@pytest.mark.parametrize("padding", [b"", bytes(5000), b"\xff" * 5000], ids=["none", "zeros", "ones"])
@pytest.mark.parametrize("progressive", [0, 1])
def test_a_jpeg_needs_its_own_end_whatever_follows(padding, progressive):
    picture = np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8)
    plain = cv2.imencode(".jpg", picture, (cv2.IMWRITE_JPEG_PROGRESSIVE, progressive))[1].tobytes()
    whole = plain[:2] + b"\xff\xe1\0\6\xff\xda\xff\xd9" + plain[2:]  # with the end of a thumbnail in it
    assert decode(CompressedImage(data=whole + padding)).shape == picture.shape
    with pytest.raises(FrameError, match="truncated"):
        decode(CompressedImage(data=whole[:-900] + padding))


def changed(message, **fields):
    for name, value in fields.items():
        setattr(message, name, value)
    return message


def png_claiming(side):
    data = bytearray(compressed(PATCHES, "png", "").data)
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return CompressedImage(data=array.array("B", data))


def cut(message):
    return changed(message, data=message.data[: len(message.data) * 9 // 10])


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (changed(raw(PATCHES, "mono16"), encoding="16UC1"), "depth image"),
        (changed(raw(PATCHES, "rgba8"), encoding="32FC1"), "depth image"),
        (changed(raw(PATCHES, "rgb8"), encoding="xyz"), "not supported"),
        (changed(raw(PATCHES, "rgb8"), step=10), "step is 10"),
        (changed(raw(PATCHES, "yuyv"), width=31), "odd size"),
        (cut(raw(PATCHES, "rgb8")), "truncated"),
        (changed(raw(PATCHES, "rgb8", padding=6), step=96), "3264 bytes, but its height and step make 3072"),
        (changed(raw(PATCHES, "nv12", padding=2), step=0), "height and step make"),
        (CompressedImage(format="h264", data=bytes(9)), "h264 video.*republish"),
        (Image(encoding="rgb8"), "empty"),
        (CompressedImage(), "not an image"),
        (compressed(PATCHES, "png", "16UC1; compressedDepth png"), "depth image"),
        (cut(compressed(PATCHES, "png", "")), "cannot be read"),
        (cut(compressed(np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8), "jpeg", "")), "truncated"),
    ],
)
def test_a_bad_frame_is_named(message, reason):
    with pytest.raises(FrameError, match=reason):
        decode(message)


@pytest.mark.parametrize(
    "message", [Image(width=8193, height=9, encoding="rgb8"), png_claiming(9000), png_claiming(60000)]
)
def test_a_huge_frame_is_refused_before_decoding(message, monkeypatch):
    monkeypatch.delattr(cv2, "imdecode")
    with pytest.raises(FrameError, match="8192x8192"):
        decode(message)


@pytest.mark.parametrize("seed", range(20))
def test_padding_and_byte_order_never_change_the_picture(seed):
    rng = np.random.default_rng(seed)
    picture = rng.integers(0, 256, (*(2 * rng.integers(2, 20, 2)), 3), np.uint8)
    for encoding in COLOUR:
        plain = decode(raw(picture, encoding))
        assert np.array_equal(decode(raw(picture, encoding, int(rng.integers(9)), bool(rng.integers(2)))), plain)
        assert encoding[:3] not in ("rgb", "bgr") or np.array_equal(plain, picture)


@pytest.mark.parametrize("seed", range(5))
def test_any_message_gives_a_picture_or_a_frame_error(seed):
    rng, pictures = np.random.default_rng(seed), 0
    for _ in range(400):
        width, height, step = rng.integers(0, (7, 7, 60)).tolist()
        message = Image(width=width, height=height, step=step, encoding=str(rng.choice(COLOUR)))
        message.data = array.array(
            "B", rng.bytes(rng.choice([height * step, height * step * 3 // 2, 3 * height * step, 99]))
        )
        damaged = compressed(PATCHES, str(rng.choice(["png", "jpeg", "bmp", "tiff"])), "")
        damaged.data[rng.integers(min(200, len(damaged.data)))] = rng.integers(256)
        with contextlib.suppress(FrameError):
            assert decode(message).shape == (height, width, 3)
            pictures += 1
        with contextlib.suppress(FrameError):
            assert decode(damaged).shape[2] == 3
    assert pictures > 20
