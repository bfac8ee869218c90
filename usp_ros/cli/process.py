"""Annotate a recorded bag offline, every frame."""

import argparse

from usp_ros.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bag", type=shared.path, metavar="IN", help="A rosbag2 folder or file, or a ROS 1 .bag.")
    parser.add_argument(
        "out", type=shared.path, metavar="OUT", help="A new bag: IN, with mask, confidence and overlay."
    )
    parser.add_argument("--video", type=shared.path, metavar="FILE", help="Also write frozen beside adapted, as .mp4.")
    shared.add_bit_depth(parser)
    shared.add_topic(parser)
    shared.add_storage(parser)
    shared.add_model(parser)


def run(options: argparse.Namespace) -> None:
    from usp_ros.adapt.adapter import Adapter, load_network
    from usp_ros.bench.process import process
    from usp_ros.data.bag_reader import Bag
    from usp_ros.settings import Settings

    settings = Settings(**shared.chosen(options))
    with Bag(options.bag, bit_depth=options.bit_depth) as bag:
        done, refused = process(
            bag,
            bag.image_topic(options.topic),
            lambda: Adapter(load_network(settings), settings),
            options.out,
            options.storage,
            options.video,
        )
    print(f"{settings.title}: wrote {done} masks to {options.out}; {refused} frames were refused")
