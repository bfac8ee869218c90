"""Serve a live page of every usp node's cameras, for a browser.

It only shows, and needs no internet. From another machine: ssh -L 8642:localhost:8642 VEHICLE.
"""

import argparse

PORT = 8642


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=PORT, metavar="N", help="Default: %(default)s; 0 takes a free one.")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="Default: this machine only. With 0.0.0.0, the whole network sees the cameras.",
    )
    parser.set_defaults(interrupted_status=0)


def run(options: argparse.Namespace) -> None:
    from usp_ros.tools.session import open_tool
    from usp_ros.tools.view.server import serving

    with open_tool("usp_view", options.ros_arguments) as tool, serving(tool, options.host, options.port) as address:
        print(f"Open {address}; Ctrl-C ends it.", flush=True)
        tool.spin(float("inf"))
