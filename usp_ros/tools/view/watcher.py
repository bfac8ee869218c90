"""The newest pictures and figures of every usp node's cameras, for any thread to read."""

import threading
import time
from collections import deque
from functools import partial
from typing import Any

from rclpy.clock import Clock, ClockType
from sensor_msgs.msg import CompressedImage

from usp_ros.msg import FrameStatus, Labels
from usp_ros.node.messages import latched
from usp_ros.tools.session import Tool

PICTURES = ("overlay", "adapted_overlay", "image", "entropy_color", "prompt")
_WINDOW = 5.0  # seconds: of the rates, and for which a picture stays subscribed to after a browser last asked


class Watcher:
    def __init__(self, tool: Tool) -> None:
        self._tool, self._changed = tool, threading.Condition()
        self._statuses: dict[str, deque[tuple[float, FrameStatus]]] = {}  # by the camera's prefix
        self._events: dict[str, deque[dict[str, str]]] = {}
        self._legends: dict[str, list[dict[str, str]]] = {}  # by node
        self._asked: dict[tuple[str, str], float] = {}
        self._pictures: dict[tuple[str, str], tuple[int, bytes]] = {}
        self._subscriptions: dict[tuple[str, str], Any] = {}
        tool.node.create_timer(0.25, self._follow, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def state(self) -> list[dict[str, Any]]:
        with self._changed:
            return [self._describe(prefix) for prefix in sorted(self._statuses)]

    def picture(self, prefix: str, name: str, after: int) -> tuple[int, bytes] | None:
        """Its number and its JPEG, if another than `after` is there within a second. Older ones are never kept."""
        key = (prefix, name)
        with self._changed:
            if prefix not in self._statuses or name not in PICTURES:
                raise KeyError(key)
            self._asked[key] = time.monotonic()
            fresh = self._changed.wait_for(lambda: self._pictures.get(key, (after,))[0] != after, 1)
            return self._pictures[key] if fresh else None

    def _follow(self) -> None:
        """The node compresses only what is subscribed to, so pictures that nobody looks at are let go."""
        tool, subscribe = self._tool, self._tool.node.create_subscription
        with self._changed:
            for prefix in (prefix for prefix in tool.camera_prefixes() if prefix not in self._statuses):
                self._statuses[prefix], self._events[prefix] = deque(maxlen=1000), deque(maxlen=20)
                topic = f"{prefix}/status"
                subscribe(FrameStatus, topic, partial(self._on_status, prefix), tool.matching_qos(topic))
                if (node := prefix.rpartition("/")[0]) not in self._legends:
                    self._legends[node] = []
                    subscribe(Labels, f"{node}/labels", partial(self._on_labels, node), latched())
            wanted = {key for key, asked in self._asked.items() if time.monotonic() - asked < _WINDOW}
            for key in wanted - self._subscriptions.keys():
                topic, heard = f"{'/'.join(key)}/compressed", partial(self._on_picture, key)
                self._subscriptions[key] = subscribe(CompressedImage, topic, heard, tool.matching_qos(topic, 1))
            for key in self._subscriptions.keys() - wanted:
                tool.node.destroy_subscription(self._subscriptions.pop(key))
                self._pictures.pop(key, None)

    def _on_status(self, prefix: str, status: FrameStatus) -> None:
        with self._changed:
            self._statuses[prefix].append((time.monotonic(), status))
            self._events[prefix].extendleft({"time": time.strftime("%X"), "text": text} for text in status.events)

    def _on_labels(self, node: str, labels: Labels) -> None:
        colours = (bytes(round(255 * part) for part in (each.r, each.g, each.b)).hex() for each in labels.colors)
        self._legends[node] = [{"name": n, "colour": f"#{c}"} for n, c in zip(labels.names, colours, strict=False)]

    def _on_picture(self, key: tuple[str, str], message: CompressedImage) -> None:
        with self._changed:
            self._pictures[key] = (time.monotonic_ns() // 1000, bytes(message.data))
            self._changed.notify_all()

    def _describe(self, prefix: str) -> dict[str, Any]:
        now, heard = time.monotonic(), self._statuses[prefix]
        own = {"name": prefix, "legend": self._legends[prefix.rpartition("/")[0]], "events": [*self._events[prefix]]}
        if not heard:
            return own | {"live": False}
        recent, last = [status for moment, status in heard if now - moment < _WINDOW], heard[-1][1]
        seconds = max(1.0, min(_WINDOW, now - heard[0][0]))
        return own | {
            **{name: getattr(last, name) for name in ("trusted", "reason", "mode", "method", "preset")},
            **{name: getattr(last, name) for name in ("latency_ms", "model_revision", "disagreement")},
            "live": now - heard[-1][0] < 2 + 3e-3 * last.latency_ms,
            "frames_hz": sum(1 + status.frames_skipped for status in recent) / seconds,
            "masks_hz": sum(not status.refused for status in recent) / seconds,
            "steps_hz": sum(status.learned for status in recent) / seconds,
        }
