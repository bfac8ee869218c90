"""A long run with everything going wrong that should be survivable."""

import multiprocessing
import time
from collections import Counter
from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import psutil
from diagnostic_msgs.msg import DiagnosticArray
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from std_srvs.srv import Trigger
from tqdm import tqdm

from usp_ros.adapt.events import Kind
from usp_ros.data.bag_writer import IMAGE_TOPIC
from usp_ros.data.demo_drive import demo_dataset
from usp_ros.msg import FrameStatus
from usp_ros.node.environment import go_private
from usp_ros.node.messages import image_message
from usp_ros.tools.rig import await_node
from usp_ros.tools.session import node_process, open_tool

_CAMERA_HZ, _CAMERA_LIFE, _ACTION_PERIOD = 10, 60.0, 10.0
_STALL_SECONDS, _MEMORY_CHANGE = 5.0, 0.05
_ACTIONS = ("save", "shadow", "adapt", "frozen", "adapt", "load", "rollback", "save")


def _camera(reliable: bool, seconds: float, sending: Any) -> None:
    """A process of its own, so that it can be killed. One frame in 25 is bad."""
    frames = [frame.image for drive in demo_dataset().drives for frame in drive.frames()]
    good = [image_message(Header(), frame) for frame in frames]
    noise = np.random.default_rng(0).integers(0, 256, frames[0].shape, np.uint8)
    pictures = (image_message(Header(), pixels) for pixels in (noise, 0 * noise, noise[..., 0].astype(np.float32)))
    bad = cycle([*pictures, Image(), Image(height=192, width=320, step=960, encoding="rgb8", data=bytes(100))])
    qos = QoSProfile(depth=2, reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT)
    with open_tool("usp_soak_camera") as tool:
        publisher = tool.node.create_publisher(Image, IMAGE_TOPIC, qos)
        sending.set()
        for index in range(round(seconds * _CAMERA_HZ)):
            publisher.publish(next(bad) if index % 25 == 24 else good[index % len(good)])
            time.sleep(1 / _CAMERA_HZ)


def soak(chosen: Mapping[str, Any], seconds: float) -> dict[str, Any]:
    go_private()
    counts: Counter[str] = Counter()
    memory: list[float] = []
    last_mask, longest_gap, rollbacks = 0.0, 0.0, 0
    spawn = multiprocessing.get_context("spawn")

    def on_status(status: FrameStatus) -> None:
        nonlocal last_mask
        counts.update(masks=not status.refused, refused=status.refused, learned=status.learned)
        last_mask = last_mask if status.refused else time.monotonic()

    def on_diagnostics(array: DiagnosticArray) -> None:
        nonlocal rollbacks
        for pair in (pair for status in array.status for pair in status.values if pair.key == Kind.ROLLBACK.value):
            counts["rollbacks"] += max(0, int(pair.value) - rollbacks)  # a load sets the node's counter back
            rollbacks = int(pair.value)

    with open_tool("usp_soak") as tool, node_process(tool, {**chosen, "save_period": 45.0}) as node:
        tool.node.create_subscription(FrameStatus, "/usp/camera/status", on_status, 100)
        tool.node.create_subscription(Image, "/usp/camera/overlay", lambda _: None, 2, raw=True)
        tool.node.create_subscription(DiagnosticArray, "/diagnostics", on_diagnostics, 10)
        await_node(tool, ["camera"])
        actions, started = cycle(_ACTIONS), time.monotonic()
        next_action, bar = started + _ACTION_PERIOD, tqdm(total=round(seconds), unit="s", disable=None)
        while (left := started + seconds - time.monotonic()) > 0:
            sending = spawn.Event()
            camera = spawn.Process(target=_camera, args=(counts["cameras"] % 2 == 0, 2 * _CAMERA_LIFE, sending))
            counts["cameras"] += 1
            camera.start()
            try:
                tool.spin_until(sending.is_set, 60)
                last_mask = born = time.monotonic()
                while (now := time.monotonic()) < born + min(left, _CAMERA_LIFE):
                    tool.spin(0.2)
                    longest_gap = max(longest_gap, now - last_mask)
                    bar.update(round(min(now - started, seconds)) - bar.n)
                    if now - started > seconds / 4:
                        memory.append(psutil.Process(node.pid).memory_info().rss / 1e6)
                    if now > next_action:
                        next_action, action = now + _ACTION_PERIOD, next(actions)
                        if action in ("adapt", "frozen", "shadow"):
                            tool.set_parameter("/usp", "mode", action)
                            counts["mode switches"] += 1
                        else:
                            counts[action if tool.call(f"/usp/{action}", Trigger).success else "failed calls"] += 1
            finally:
                camera.kill()
                camera.join()
        bar.close()
    return dict(counts) | {
        "minutes": seconds / 60,
        "longest wait for a mask (s)": round(longest_gap, 2),
        "resident memory (MB)": [round(value, 1) for value in (memory[0], max(memory), memory[-1])],
        "memory change": round(max(abs(value / memory[0] - 1) for value in memory), 4),
        "exit status": node.returncode,
    }


def failures(result: Mapping[str, Any]) -> list[str]:
    checks = {
        "the masks stalled": result["longest wait for a mask (s)"] > _STALL_SECONDS or not result.get("masks"),
        "memory changed by over 5%": result["memory change"] > _MEMORY_CHANGE,
        "a service call failed": result.get("failed calls"),
        "the node did not exit cleanly": result["exit status"],
    }
    return [problem for problem, found in checks.items() if found]
