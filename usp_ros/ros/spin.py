"""Running the node until it is told to stop."""

import threading
from collections.abc import Sequence

import rclpy
from rclpy.executors import SingleThreadedExecutor

from usp_ros.ros import session
from usp_ros.ros.node import UspNode


def spin_node(arguments: Sequence[str], stop: threading.Event) -> None:
    session.init(arguments)
    node = UspNode()
    try:
        node.autostart()
        executor = SingleThreadedExecutor()
        executor.add_node(node)
        while not stop.is_set():
            executor.spin_once(timeout_sec=0.2)
    finally:
        node.release()
        node.destroy_node()
        rclpy.shutdown()
