"""The running node under measured load."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sensor_msgs.msg import Image

from usp_ros.bench.metrics import percentiles
from usp_ros.errors import UspError
from usp_ros.msg import FrameStatus
from usp_ros.ros.environment import go_private
from usp_ros.ros.rig import await_node, serialised
from usp_ros.ros.session import Tool, node_process, open_tool


class _Cameras:
    def __init__(self, tool: Tool, names: Sequence[str], frames: Sequence[bytes]) -> None:
        self._tool, self._frames, self._sent = tool, frames, 0
        self._publishers = [tool.node.create_publisher(Image, f"/{name}/image_raw", 2) for name in names]
        self._statuses: list[list[FrameStatus]] = [[] for _ in names]
        for name, statuses in zip(names, self._statuses, strict=True):
            tool.node.create_subscription(FrameStatus, f"/usp/{name}/status", statuses.append, 100)
            # Masks cost their transport only if someone listens.
            tool.node.create_subscription(Image, f"/usp/{name}/mask", lambda _: None, 2, raw=True)
        await_node(tool, names)

    def one_by_one(self, seconds: float) -> dict[str, Any]:
        """Each frame as soon as the last is answered: the top rate at which none waits."""
        started = self._begin()
        while time.monotonic() - started < seconds:
            self._send()
            self._drain()
        return self._summary(self._sent / (time.monotonic() - started))

    def paced(self, rate: float, seconds: float) -> dict[str, Any]:
        started = self._begin()
        for index in range(max(1, round(rate * seconds))):
            self._tool.spin(started + index / rate - time.monotonic())
            self._send()
        self._drain()
        return self._summary(rate)

    def _begin(self) -> float:
        self._sent = 0
        for statuses in self._statuses:
            statuses.clear()
        return time.monotonic()

    def _send(self) -> None:
        self._sent += 1
        for offset, publisher in enumerate(self._publishers):
            publisher.publish(self._frames[(self._sent + 5 * offset) % len(self._frames)])

    def _drain(self) -> None:
        """Until every frame is answered or skipped. One lost on the way never is, so also until answers stop."""

        def accounted() -> int:
            return sum(1 + status.frames_skipped for statuses in self._statuses for status in statuses)

        if not self._tool.spin_until(lambda: all(self._statuses), 600):
            raise UspError("the node gave no answer within 600 s")
        patience = 2 + 3e-3 * max(status.latency_ms for statuses in self._statuses for status in statuses)
        self._tool.spin_until(lambda: accounted() >= self._sent * len(self._statuses), patience)

    def _summary(self, rate: float) -> dict[str, Any]:
        every = [status for statuses in self._statuses for status in statuses]
        return {
            "camera_hz": rate,
            "frames": self._sent,
            "masks": [sum(not status.refused for status in statuses) for statuses in self._statuses],
            "learned": [sum(status.learned for status in statuses) for statuses in self._statuses],
            "latency": percentiles([status.latency_ms / 1e3 for status in every]),
            "overhead": percentiles([(status.latency_ms - status.network_ms) / 1e3 for status in every]),
        }


def stress(
    chosen: Mapping[str, Any], images: Sequence[np.ndarray], seconds: float, counts: Sequence[int]
) -> dict[str, Any]:
    go_private()
    frames, loads = serialised(images), {}

    def run(count: int, method: Mapping[str, Any], plan: Mapping[str, float | None]) -> None:
        names = [f"camera{number}" for number in range(count)]
        with open_tool("usp_stress") as tool, node_process(tool, {**chosen, **method, "cameras": names}):
            cameras = _Cameras(tool, names, frames)
            cameras.one_by_one(min(seconds, 3))
            for name, share in plan.items():
                if share is None:
                    loads[name] = cameras.one_by_one(seconds / 4)
                else:
                    loads[name] = cameras.paced(share * top_rate(), seconds)

    def top_rate() -> float:
        # From the node's own time for a frame: the rate above also holds the wait for the next one.
        return 1e3 / loads["frozen, one by one"]["latency"]["p50_ms"]

    run(1, {"method": "source"}, {"frozen, one by one": None, "frozen at 80%": 0.8})
    run(1, {}, {"adapting at 80%": 0.8})
    for count in counts:
        run(count, {}, {f"{count} x adapting at 150%": 1.5})
    frozen, adapting = loads["frozen at 80%"], loads["adapting at 80%"]
    tails = adapting["latency"]["p99_ms"], frozen["latency"]["p99_ms"]
    ratios = {
        "masks": adapting["masks"][0] / frozen["masks"][0],
        "learned share": adapting["learned"][0] / adapting["frames"],
        "p99 latency": tails[0] / tails[1] if all(tails) else None,
    }
    return {"loads": loads, "adapting_vs_frozen": ratios}
