"""Publish a bag once a node is ready for it, and sum up the node's answers. A labelled bag is also scored."""

import argparse
import logging
import tempfile
from pathlib import Path
from typing import Any

from usp_ros.cli import options as shared
from usp_ros.cli.remedies import as_typed
from usp_ros.errors import DataError

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bag", type=shared.path, metavar="BAG", help="A rosbag2 folder or file, or a ROS 1 .bag.")
    parser.add_argument(
        "--lockstep", action="store_true", help="Wait for each frame's answer, so that none is skipped."
    )
    parser.add_argument("--rate", type=shared.positive(float), default=1.0, help="Times the recorded pace. Default: 1.")
    parser.add_argument("--loop", action="store_true", help="Start again at the end, until Ctrl-C.")
    shared.add_topic(parser)
    shared.add_labels(parser)
    shared.add_waiting(parser)
    parser.set_defaults(interrupted_status=0)  # Ctrl-C is the ordinary way to end a replay


def run(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    from usp_ros.data.bag_reader import Bag
    from usp_ros.tools.replay import Playback, Player
    from usp_ros.tools.session import open_tool

    playback = Playback(options.topic, options.to, options.lockstep, options.rate, options.loop, options.timeout)
    with (
        Bag(options.bag, options.label_topic, options.label_ids) as bag,
        open_tool("usp_replay", options.ros_arguments) as tool,
    ):
        player, scores = Player(tool, bag, playback), []
        player.connect()
        route = None if options.loop else _labelled(bag, player)
        if route:
            scores = _scored(tool, bag, player, route)
        else:
            with tqdm(total=None if options.loop else player.frames, unit="frame", disable=None) as bar:
                player.play(lambda *_: bar.update())
    print("\n".join([player.summary(), *scores]), flush=True)


def _labelled(bag: Any, player: Any) -> Any | None:
    try:
        routes = [route for route in player.routes if len(bag.cameras()) == 1 or bag.labels_are_for(route.source)]
        if bag.label_times and not routes:
            raise DataError("the labels' frame_id is that of no single camera that is played")
        return routes[0] if bag.label_times else None
    except DataError as error:
        _log.warning("there will be no score: %s", error)
        return None


def _scored(tool: Any, bag: Any, player: Any, route: Any) -> list[str]:
    from usp_ros.bench.results import summary
    from usp_ros.bench.score import score
    from usp_ros.data.bag_reader import Bag
    from usp_ros.tools.collect import record_masks

    with tempfile.TemporaryDirectory() as folder:
        masks, topic = Path(folder) / "masks", f"{route.outputs}/mask"
        record_masks(tool, player, [topic], masks, only=bag.label_times, others_listen=True)
        try:
            with Bag(masks) as recording:
                result = score(bag, route.source, recording, topic, paced=False)
        except DataError as error:
            return [as_typed(f"There is no score: {error}")]
    return [f"The labelled frames that got a mask on {topic}:", summary(result)]
