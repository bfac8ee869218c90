"""Publish a bag, once a node is ready for it."""

import argparse

from usp_ros.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bag", type=shared.path, metavar="BAG", help="A rosbag2 folder or file, or a ROS 1 .bag.")
    parser.add_argument(
        "--lockstep", action="store_true", help="Wait for each frame's answer, so that none is skipped."
    )
    parser.add_argument("--rate", type=shared.positive(float), default=1.0, help="Times the recorded pace. Default: 1.")
    parser.add_argument("--loop", action="store_true", help="Start again at the end, until Ctrl-C.")
    shared.add_topic(parser)
    shared.add_waiting(parser)
    parser.set_defaults(interrupted_status=0)  # Ctrl-C is the ordinary way to end a replay


def run(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    from usp_ros.data.bag_reader import Bag
    from usp_ros.tools.replay import Playback, Player
    from usp_ros.tools.session import open_tool

    playback = Playback(options.topic, options.to, options.lockstep, options.rate, options.loop, options.timeout)
    with Bag(options.bag) as bag, open_tool("usp_replay", options.ros_arguments) as tool:
        player = Player(tool, bag, playback)
        player.connect()
        with tqdm(total=None if options.loop else player.frames, unit="frame", disable=None) as bar:
            player.play(lambda *_: bar.update())
    print(f"replayed {player.sent} frames of {player.source}")
