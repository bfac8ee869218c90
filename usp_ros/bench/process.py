"""Annotating a recorded bag offline, every frame."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tqdm import tqdm

from usp_ros.adapt.adapter import Adapter
from usp_ros.adapt.prediction import Prediction
from usp_ros.data.bag_reader import Bag
from usp_ros.data.bag_writer import image_message, open_writer, stamp_of
from usp_ros.data.decode import decode
from usp_ros.data.video import video_writer
from usp_ros.errors import DataError, FrameError
from usp_ros.files import staged
from usp_ros.palette import mosaic
from usp_ros.render import Painter

_log = logging.getLogger(__name__)
_PREFIX = "/usp/camera"
_PICTURES = ("confidence", "overlay")


def process(
    bag: Bag,
    camera: str,
    make_adapter: Callable[[], Adapter],
    out: Path,
    storage: str,
    video: Path | None,
    bit_depth: int,
) -> tuple[int, int]:
    """Copy the bag and add the node's outputs. Returns how many frames got a mask, and how many were refused."""
    if bag.count(f"{_PREFIX}/mask"):
        raise DataError(f"{bag.path} has masks on {_PREFIX}/mask already; process the original bag")
    done = refused = 0
    with ExitStack() as stack:
        fps = np.clip(bag.count(camera) / max(bag.seconds, 1e-3), 1, 60)
        append = stack.enter_context(video_writer(video, float(fps))) if video else None
        writer = stack.enter_context(open_writer(stack.enter_context(staged(out)), storage))
        adapter = make_adapter()  # after the outputs, so that a taken name is reported before a long download
        painter = Painter(adapter.network.checkpoint.labels, adapter.network.device)
        bar = stack.enter_context(tqdm(total=bag.count(camera), unit="frame", disable=None))
        for connection, time, raw in bag.records():
            qos = getattr(connection.ext, "offered_qos_profiles", ())
            writer.write_raw(connection.topic, connection.msgtype, time, raw, bag.ros2_types, qos)
            if connection.topic != camera:
                continue
            bar.update()
            message = bag.deserialize(raw, connection.msgtype)
            try:
                image = decode(message, bit_depth)
                (prediction,) = adapter.predict({"camera": image})
            except FrameError as error:
                _log.warning("no mask for the frame at %.9f: %s", stamp_of(message) / 1e9, error)
                refused += 1
                continue
            pictures = {"mask": prediction.mask} | painter.paint(prediction, _PICTURES)
            for name, picture in pictures.items():
                writer.write(f"{_PREFIX}/{name}", time, image_message(message.header, picture))
            if append:
                append(_frozen_beside_adapted(adapter, painter, image, prediction))
            adapter.follow_up(prediction)
            done += 1
        if not done:
            raise DataError(f"none of the {refused} frames on {camera} could be decoded")
    return done, refused


def _frozen_beside_adapted(adapter: Adapter, painter: Painter, image: np.ndarray, prediction: Prediction) -> np.ndarray:
    (frozen,) = adapter.predict({"camera": image}, source_only=True)
    sides = {
        "frozen": frozen,
        f"{adapter.settings.method} ({adapter.settings.preset})": prediction.shadow or prediction,
    }
    overlays = {caption: painter.paint(side, ["overlay"])["overlay"] for caption, side in sides.items()}
    return mosaic(overlays, columns=2, width=min(960, max(320, image.shape[1])))
