"""Starting rclpy, for the node and for the tools around it."""

import os
from collections.abc import Sequence

import rclpy
from rclpy.signals import SignalHandlerOptions

from usp_ros.errors import SettingError
from usp_ros.node import environment


def init(arguments: Sequence[str] = ()) -> None:
    os.environ.update(environment.defaults(os.environ))
    try:
        # rclpy's own handlers shut ROS down under the running threads, and twice if launch repeats the signal.
        rclpy.init(args=["usp", *arguments], signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        raise SettingError(f"ROS refuses its arguments: {str(error).partition(', at ')[0]}") from error
