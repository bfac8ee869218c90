"""Score any node's masks against a bag's labels, matched by stamp.

It plays BAG to the running node, in lockstep unless --paced, or reads the masks from --recorded.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from usp_ros.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bag", type=shared.path, metavar="BAG", help="With the frames and their labels.")
    parser.add_argument("--mask-topic", help="mono8 class ids. Default: the usp node's.")
    parser.add_argument("--recorded", type=shared.path, metavar="MASKS", help="A bag that holds the masks; may be BAG.")
    parser.add_argument("--paced", action="store_true", help="At the recorded pace; also gives what a vehicle had.")
    parser.add_argument("--reduce-labels", action="store_true", help="Label 0 is no class, and class k is label k + 1.")
    shared.add_json(parser)
    shared.add_topic(parser)
    shared.add_labels(parser)
    shared.add_waiting(parser)


def run(options: argparse.Namespace) -> None:
    from usp_ros.bench.results import figure, summary
    from usp_ros.bench.score import check_labelled, score
    from usp_ros.data.bag_reader import Bag
    from usp_ros.files import write_json

    with ExitStack() as stack:
        bag = stack.enter_context(Bag(options.bag, options.label_topic, options.label_ids))
        camera = bag.image_topic(options.topic)
        check_labelled(bag)
        recorded, mask_topic = options.recorded, options.mask_topic or "/usp/camera/mask"
        if not recorded:
            from usp_ros.tools.collect import record_masks
            from usp_ros.tools.replay import Playback, Player
            from usp_ros.tools.session import open_tool

            recorded = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "masks"
            playback = Playback(
                camera, options.to, not options.paced, timeout=options.timeout, masks=options.mask_topic
            )
            with open_tool("usp_score", options.ros_arguments) as tool:
                player = Player(tool, bag, playback)
                player.connect()
                mask_topic = tool.node.resolve_topic_name(options.mask_topic or f"{player.routes[0].outputs}/mask")
                record_masks(tool, player, [mask_topic], recorded)
        result = score(
            bag, camera, stack.enter_context(Bag(recorded)), mask_topic, options.paced, options.reduce_labels
        )
    if options.json:
        write_json(options.json, result)
    print(f"{mask_topic}: {result['method']} (preset {result['preset']})\n{summary(result)}")
    print(
        f"{sum(row['skipped'] for row in result['results'])} labelled frames got no mask, and are not in these scores."
    )
    if vehicle := result.get("vehicle"):
        latency = vehicle["latency"]
        print(
            f"A vehicle had {figure(vehicle['mean_miou'])} mIoU. {vehicle['skipped']} of {vehicle['frames']} frames "
            f"were skipped; latency p50 {figure(latency['p50_ms'])} ms, p99 {figure(latency['p99_ms'])} ms."
        )
    elif options.paced:
        print("This bag's stamps are made up, so there is no score for a vehicle.")
