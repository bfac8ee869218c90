"""Annotating a recorded bag offline, every frame."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tqdm import tqdm

from usp_ros.adapt.adapter import Adapter
from usp_ros.adapt.prediction import Prediction
from usp_ros.data.bag_reader import Bag
from usp_ros.data.bag_writer import BagWriter, image_message, labels_message, open_writer
from usp_ros.data.pictures import Decoder, Picture
from usp_ros.data.video import video_writer
from usp_ros.errors import DataError, FrameError
from usp_ros.files import staged
from usp_ros.palette import mosaic
from usp_ros.render import Painter

_log = logging.getLogger(__name__)
_PREFIX, _LABELS_TOPIC = "/usp/camera", "/usp/labels"
_PICTURES = ("confidence", "overlay")


def process(
    bag: Bag, camera: str, make_adapter: Callable[[], Adapter], out: Path, storage: str, video: Path | None
) -> tuple[int, int]:
    """Copy the bag and add the node's outputs. Returns how many frames got a mask, and how many were refused."""
    if bag.count(f"{_PREFIX}/mask"):
        raise DataError(f"{bag.path} has masks on {_PREFIX}/mask already; process the original bag")
    done, refusals = 0, Counter[str]()
    with ExitStack() as stack:
        draft = stack.enter_context(staged(out))  # first, so that it appears only after the video is whole
        append = stack.enter_context(video_writer(video, float(np.clip(bag.rate(camera), 1, 60)))) if video else None
        writer = stack.enter_context(open_writer(draft, storage))
        adapter = make_adapter()  # after the outputs, so that a taken name is reported before a long download
        labels = adapter.network.checkpoint.labels
        painter = Painter(labels, adapter.network.device)
        for time, head, image in tqdm(
            _copying(bag, camera, writer), total=bag.count(camera), unit="frame", disable=None
        ):
            try:
                if isinstance(image, FrameError):
                    raise image
                (prediction,) = adapter.predict({"camera": image})
            except FrameError as error:
                if not refusals[str(error)]:
                    _log.warning("no mask for the frame at %.9f in the bag: %s", time / 1e9, error)
                refusals[str(error)] += 1
                continue
            if not done:
                writer.write(_LABELS_TOPIC, time, labels_message(labels))
            pictures = {"mask": prediction.mask} | painter.paint(prediction, _PICTURES)
            for name, picture in pictures.items():
                writer.write(f"{_PREFIX}/{name}", time, image_message(head, picture))
            if append:
                append(_frozen_beside_adapted(adapter, painter, image, prediction))
            adapter.follow_up(prediction)
            done += 1
        if not done:
            raise DataError(f"none of the {refusals.total()} frames on {camera} could be decoded")
    return done, refusals.total()


def _copying(bag: Bag, camera: str, writer: BagWriter) -> Iterator[Picture]:
    """Copy every message, and give the camera's pictures on the way."""
    decoder = Decoder(bag.bit_depth)
    for topic, time, raw in bag.records():
        if topic.name == _LABELS_TOPIC:
            _log.warning("left out %s, which names the classes of another run", topic.name)
            continue
        writer.write_raw(topic, time, raw)
        if topic.name == camera:
            try:
                message = bag.deserialize(topic, raw)
            except FrameError as error:
                yield Picture(time, None, error)
            else:
                yield from decoder.feed(time, message)
    yield from decoder.finish()


def _frozen_beside_adapted(adapter: Adapter, painter: Painter, image: np.ndarray, prediction: Prediction) -> np.ndarray:
    (frozen,) = adapter.predict({"camera": image}, source_only=True)
    sides = {
        "frozen": frozen,
        f"{adapter.settings.method} ({adapter.settings.preset})": prediction.shadow or prediction,
    }
    overlays = {caption: painter.paint(side, ["overlay"])["overlay"] for caption, side in sides.items()}
    return mosaic(overlays, columns=2, width=min(960, max(320, image.shape[1])))
