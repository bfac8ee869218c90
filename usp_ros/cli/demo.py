"""Run the node and a replayed drive as two processes over ROS 2, and leave a video and a score.

By default it is a drawn street and a tiny model that has seen only clear weather. Traffic stays on this machine.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from usp_ros.cli import options as shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=shared.path, help="A dataset, a folder of frames, a video or a bag instead.")
    parser.add_argument("--out", type=shared.path, default="demo-output", metavar="DIR", help="Default: demo-output.")
    shared.add_data(parser)
    shared.add_model(parser, model="demo, or with --data the Cityscapes B5")


def run(options: argparse.Namespace) -> None:
    from usp_ros.bench.results import comparison
    from usp_ros.data.bag_reader import Bag
    from usp_ros.data.bag_writer import write_dataset
    from usp_ros.data.demo_drive import demo_dataset
    from usp_ros.data.sources import open_dataset
    from usp_ros.files import write_json
    from usp_ros.settings import Settings
    from usp_ros.tools.demo import run_demo

    chosen = ({} if options.data else {"model": "demo"}) | shared.chosen(options)
    caption = f"{Settings(**chosen).title}, on {options.data or 'the drawn demo drive'}"
    video = options.out / "demo.mp4"
    print(f"Demo: {caption}", flush=True)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data = (
            stack.enter_context(open_dataset(options.data, **shared.data(options))) if options.data else demo_dataset()
        )
        write_dataset(data.select(options.conditions), scratch / "drive", fps=10)
        results = run_demo(stack.enter_context(Bag(scratch / "drive")), chosen, video, scratch)
    for result in results:
        write_json(options.out / f"{result['name']}.json", result | {"name": f"demo, {result['name']}"})
    print(
        f"\nDemo: {caption}\n{comparison(results) if results else 'The frames have no labels, so there is no score.'}"
    )
    print(f"\nThe video is {video}. To run SegFormer-B5 on your own bag:\n")
    print("  ros2 launch usp_ros usp.launch.py bag:=YOUR_BAG rviz:=true")
    print("  usp process YOUR_BAG annotated --video annotated.mp4   # offline, with no ros2 command")
