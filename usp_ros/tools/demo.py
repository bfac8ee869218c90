"""The demo: one drive through a node of our own in shadow mode, which gives the frozen and the adapted mask."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from std_msgs.msg import String

from usp_ros.bench.results import Result
from usp_ros.bench.score import score
from usp_ros.class_map import ClassMap
from usp_ros.data.bag_reader import Bag
from usp_ros.data.bag_writer import IMAGE_TOPIC, stamp_of
from usp_ros.data.classes import match
from usp_ros.data.decode import decode, decode_mask
from usp_ros.data.video import video_writer
from usp_ros.errors import UspError
from usp_ros.msg import Labels
from usp_ros.node.environment import go_private
from usp_ros.node.messages import latched
from usp_ros.tools.collect import record_masks
from usp_ros.tools.demo_picture import DemoPicture
from usp_ros.tools.replay import Playback, Player
from usp_ros.tools.session import Tool, node_process, open_tool
from usp_ros.tools.view.server import serving

_log = logging.getLogger(__name__)
_MASKS = {"frozen": "/usp/camera/mask", "adapted": "/usp/camera/adapted_mask"}
_PROMPT = "/usp/camera/prompt"


def run_demo(
    bag: Bag,
    chosen: Mapping[str, Any],
    video: Path,
    caption: str,
    scratch: Path,
    report: Callable[[list[Result]], None],
    port: int | None,
) -> None:
    """Write the video, and `report` the scores, if the bag has labels. With a `port`, go on live until Ctrl-C."""
    go_private()
    parameters = {**chosen, "shed_learning": False, "mode": "shadow", "replayed": True}
    with open_tool("usp_demo") as tool, node_process(tool, parameters), ExitStack() as live:
        if port is not None:
            _log.info("Watch it at %s", address := live.enter_context(serving(tool, "127.0.0.1", port)))
        with (
            video_writer(video, 10, replace=True) as append,
            closing(Player(tool, bag, Playback(lockstep=True))) as player,
        ):
            player.connect()
            film = _filmer(tool, bag, caption, append)
            record_masks(tool, player, [*_MASKS.values()], scratch / "masks", film, only=bag.label_times)
        with Bag(scratch / "masks") as recording:
            scored = _MASKS.items() if bag.label_times else ()
            report([score(bag, IMAGE_TOPIC, recording, topic, paced=False) | {"name": name} for name, topic in scored])
        if port is not None:
            _log.info("The drive now plays again and again at %s; Ctrl-C ends it.", address)
            player = Player(tool, bag, Playback(loop=True))
            player.connect()
            player.play(others_listen=False)


def _filmer(tool: Tool, bag: Bag, caption: str, append: Callable[[Any], None]) -> Callable[[bytes], None]:
    newest: dict[str, Any] = {}
    for topic in (*_MASKS.values(), _PROMPT):
        tool.node.create_subscription(Image, topic, partial(newest.__setitem__, topic), 5)
    classes: dict[str, Any] = {}
    for kind, topic in ((Labels, "labels"), (String, "class_map")):
        tool.node.create_subscription(kind, f"/usp/{topic}", partial(classes.__setitem__, topic), latched())
    if not tool.spin_until(lambda: "labels" in classes, 60):
        raise UspError("the node did not name its classes")
    tool.meet("/usp")
    names = list(classes["labels"].names)
    model = ClassMap.from_json(classes["class_map"].data) if "class_map" in classes else names
    matching = match(model, bag.classes) if bag.label_times else None
    picture = DemoPicture(caption, names, matching, bag.count(IMAGE_TOPIC))

    def film(raw: bytes) -> None:
        frame = deserialize_message(raw, Image)
        if not tool.spin_until(lambda: [each.header for each in newest.values()] == [frame.header] * 3, 60):
            raise UspError("the node sent no pictures for a frame; its log says why")
        condition = bag.conditions[bag.condition_index(stamp_of(frame))][1]
        masks = [decode_mask(newest[topic]) for topic in _MASKS.values()]
        append(picture.next(condition, decode(frame), masks, decode(newest[_PROMPT]), bag.label(stamp_of(frame))))

    return film
