"""Replay a labelled bag through the node in lockstep, score it, and exit. Traffic stays on this machine."""

import os

from launch.actions import OpaqueFunction, SetEnvironmentVariable

from launch import Action, LaunchContext, LaunchDescription
from usp_ros.node import environment, launching

ARGUMENTS = launching.NODE_ARGUMENTS | {
    "bag": ("", "A bag with labels, such as `usp bag` writes."),
    **launching.BAG_ARGUMENTS,
    "json": ("", "A file for the results."),
    "paced": ("false", "Play at the recorded pace, and report what a vehicle would have had."),
}


def actions(context: LaunchContext) -> list[Action]:
    given = launching.values(context, ARGUMENTS)
    if not given["bag"]:
        raise ValueError("name the bag to score: bag:=PATH")
    paced = launching.flag(given, "paced")
    score = [
        "score",
        *launching.bag_options(given),
        *(["--paced"] * paced),
        *([f"--json={given['json']}"] if given["json"] else []),
    ]
    return [
        *(SetEnvironmentVariable(name, value) for name, value in environment.loopback(os.environ).items()),
        launching.usp_node(given, {"shed_learning": paced, "use_sim_time": True, "replayed": True}),
        launching.usp(given, score, on_exit=launching.end_launch),
    ]


def generate_launch_description() -> LaunchDescription:
    return LaunchDescription([*launching.declare(ARGUMENTS), OpaqueFunction(function=actions)])
