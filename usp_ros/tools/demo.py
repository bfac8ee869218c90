"""The demo: one drive through a node of our own, first frozen and then adapting."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image

from usp_ros.bench.results import Result
from usp_ros.bench.score import score
from usp_ros.data.bag_reader import Bag
from usp_ros.data.bag_writer import IMAGE_TOPIC, stamp_of
from usp_ros.data.decode import decode
from usp_ros.data.video import video_writer
from usp_ros.errors import UspError
from usp_ros.node.environment import go_private
from usp_ros.palette import mosaic
from usp_ros.tools.collect import record_masks
from usp_ros.tools.replay import Playback
from usp_ros.tools.session import Tool, node_process, open_tool

_PANELS = {"overlay": "overlay", "entropy_color": "entropy", "prompt": "prompt"}


def run_demo(bag: Bag, chosen: Mapping[str, Any], video: Path, scratch: Path) -> list[Result]:
    """Write the video, and return the frozen and the adapted scores if the bag has labels."""
    go_private()
    playback, topics = Playback(lockstep=True), {}
    with open_tool("usp_demo") as tool, node_process(tool, {**chosen, "shed_learning": False, "mode": "frozen"}):
        if bag.label_times:
            topics["frozen"] = record_masks(tool, bag, playback, scratch / "frozen")
        tool.set_parameter("/usp", "mode", chosen.get("mode", "adapt"), playback.timeout)
        with video_writer(video, 10, replace=True) as append:
            topics["adapted"] = record_masks(tool, bag, playback, scratch / "adapted", _filmer(tool, bag, append))
    results = []
    for name, topic in topics.items() if bag.label_times else ():
        with Bag(scratch / name) as recording:
            results.append(score(bag, IMAGE_TOPIC, recording, topic, paced=False) | {"name": name})
    return results


def _filmer(tool: Tool, bag: Bag, append: Callable[[np.ndarray], None]) -> Callable[[bytes], None]:
    newest: dict[str, Image] = {}
    for topic in _PANELS:
        tool.node.create_subscription(Image, f"/usp/camera/{topic}", partial(newest.__setitem__, topic), 5)

    def film(raw: bytes) -> None:
        frame = deserialize_message(raw, Image)
        if not tool.spin_until(lambda: [p.header for p in newest.values()] == [frame.header] * len(_PANELS), 60):
            raise UspError("the node sent no pictures for a frame; its log says why")
        condition = bag.conditions[bag.condition_index(stamp_of(frame))][1]
        panels = {f"demo: camera, {condition}": frame} | {caption: newest[topic] for topic, caption in _PANELS.items()}
        append(
            mosaic({caption: decode(image) for caption, image in panels.items()}, 2, min(960, max(480, frame.width)))
        )

    return film
