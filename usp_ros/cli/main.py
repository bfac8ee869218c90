"""The `usp` command. Its parsers import nothing heavy, so that --help is quick and works without torch."""

import argparse
import logging
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from usp_ros.cli import bag, demo, evaluate, export, node, process, replay, report, score, soak, speed, stress
from usp_ros.cli.remedies import explain
from usp_ros.runtime.process import tune

COMMANDS = (demo, node, bag, replay, process, evaluate, score, report, export, speed, stress, soak)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="usp", description="Segmentation for ROS 2 that adapts to the weather.")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        summary = module.__doc__ or ""
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=summary.partition("\n")[0], description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return top


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    words = list(sys.argv[1:] if arguments is None else arguments)
    split = words.index("--ros-args") if "--ros-args" in words else len(words)
    options = parser().parse_args(words[:split], argparse.Namespace(ros_arguments=words[split:]))
    logging.basicConfig(format="%(message)s")
    logging.getLogger("usp_ros").setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    tune()
    try:
        options.run(options)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        sys.exit(f"usp: {message}")
    sys.exit(0)


def _interrupt(*_: object) -> None:
    """Unwind once, so that half-written outputs are removed. `ros2 launch` repeats the signal."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
