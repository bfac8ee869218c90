"""An RGB picture as each kind of camera would send it, written without the decoder's tables."""

import array
import io

import numpy as np
from PIL import Image as Picture
from sensor_msgs.msg import CompressedImage, Image

LAYOUTS = ["rgb", "bgr", "rgba", "bgra", "bayer_rggb", "bayer_bggr", "bayer_gbrg", "bayer_grbg"]
YUV = ["yuv422", "uyvy", "yuv422_yuy2", "yuyv", "nv12", "nv21", "nv24"]
COLOUR = [f"{layout}{bits}" for layout in LAYOUTS for bits in (8, 16)] + YUV


def _planes(rgb, encoding):
    height, width = rgb.shape[:2]
    if encoding in YUV:
        matrix = np.array([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]) / 255
        y, u, v = np.moveaxis((rgb @ matrix.T + (16, 128, 128)).round(), 2, 0)
        if encoding == "nv24":
            return [y, np.dstack([u, v])]
        if encoding.startswith("nv"):
            return [y, np.dstack([u, v] if encoding == "nv12" else [v, u])[::2, ::2]]
        chroma = np.dstack([u[:, ::2], v[:, ::2]]).reshape(height, width)
        return [np.dstack([chroma, y] if encoding in ("yuv422", "uyvy") else [y, chroma])]
    layout = encoding.removesuffix("16").removesuffix("8")
    if layout.startswith("bayer"):
        mosaic = np.zeros((height, width))
        for place, colour in enumerate(layout[-4:]):
            cell = np.s_[place // 2 :: 2, place % 2 :: 2]
            mosaic[cell] = rgb[cell][..., "rgb".index(colour)]
        return [mosaic]
    if layout == "mono":
        return [rgb[..., 0]]
    return [np.dstack([rgb[..., "rgb".index(c)] if c != "a" else np.full((height, width), 255) for c in layout])]


def raw(rgb, encoding, padding=0, big_endian=False, bits=16):
    wide = encoding.endswith("16")
    dtype, top = (">u2" if big_endian else "<u2", 2**bits - 1) if wide else ("u1", 255)
    planes = [(plane / 255 * top).round().astype(dtype).reshape(len(plane), -1) for plane in _planes(rgb, encoding)]
    planes = [np.ascontiguousarray(plane).view(np.uint8) for plane in planes]
    rows = [np.pad(p, ((0, 0), (0, padding * p.shape[1] // planes[0].shape[1])), constant_values=77) for p in planes]
    message = Image(height=len(rgb), width=rgb.shape[1], encoding=encoding, step=rows[0].shape[1])
    message.is_bigendian, message.data = int(big_endian), array.array("B", b"".join(r.tobytes() for r in rows))
    return message


def compressed(pixels, codec, declared):
    file = io.BytesIO()
    Picture.fromarray(pixels).save(file, codec, quality=98, subsampling=0)
    return CompressedImage(format=declared, data=array.array("B", file.getvalue()))
