"""Run the node, named usp.

Settings are ROS parameters: --ros-args -p NAME:=VALUE, or --ros-args --params-file FILE.
"""

import argparse
import os
import signal
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack

import yaml

from usp_ros.cli import options as shared

_GRACE_SECONDS = 3.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)


def run(options: argparse.Namespace) -> None:
    arguments = list(options.ros_arguments)
    for name, value in shared.chosen(options).items():
        text = yaml.safe_dump(
            [list(value) if isinstance(value, tuple) else value], default_flow_style=True, width=2**20
        )
        arguments += ["--ros-args", "-p", f"{name}:={text.strip()[1:-1]}"]
    stop, leaving = threading.Event(), ExitStack()
    ended: Future[None] = Future()

    def spin() -> None:
        try:
            from usp_ros.node.spin import spin_node

            spin_node(arguments, stop, leaving)
            ended.set_result(None)
        except Exception as error:
            ended.set_exception(error)

    # This thread only waits, so that Ctrl-C works during an import, a download or a long step.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    thread = threading.Thread(target=spin, name="node", daemon=True)
    thread.start()
    while thread.is_alive() and not stop.is_set():
        time.sleep(0.05)
    if stop.is_set():
        thread.join(_GRACE_SECONDS)
        leaving.close()
        sys.stdout.flush()
        os._exit(0)  # an ordinary exit would wait for a thread that is inside torch
    ended.result()
