"""One camera's subscription, which follows its publisher's type and reliability, and can say why it is silent."""

import logging
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy, qos_profile_sensor_data
from sensor_msgs.msg import CameraInfo

from usp_ros.data.bag_writer import camera_info_topic
from usp_ros.data.decode import LIVE_VIDEO_REMEDY
from usp_ros.data.message_types import VIDEO_TYPES
from usp_ros.node import environment
from usp_ros.node.messages import IMAGE_CLASSES, latched
from usp_ros.node.qos import Overrides

try:
    from rclpy.event_handler import SubscriptionEventCallbacks
except ImportError:  # Humble
    from rclpy.qos_event import SubscriptionEventCallbacks

_log = logging.getLogger(__name__)


class CameraInput:
    def __init__(
        self,
        node: Node,
        topic: str,
        overrides: Overrides,
        on_frame: Callable[[Any], None],
        on_info: Callable[[CameraInfo], None],
        on_latched_info: Callable[[CameraInfo], None],
    ) -> None:
        self._node, self._on_frame, self._name = node, on_frame, topic
        self.topic = node.resolve_topic_name(topic)
        self._options = overrides.options(self.topic, "subscription")
        self.last_frame = time.monotonic()
        self.interval = 0.0  # between frames; recent and on the long side
        self.frames = self.lost = self._known_publishers = 0
        self._wanted = ("sensor_msgs/msg/Image", True)
        self._subscription = self._subscribe()
        self._on_latched_info, self._info_topic = on_latched_info, camera_info_topic(self.topic)
        self._infos = [node.create_subscription(CameraInfo, self._info_topic, on_info, qos_profile_sensor_data)]

    def follow(self) -> None:
        """A best-effort subscriber loses large frames, and a reliable one hears no best-effort publisher."""
        self._follow_latched_info()
        publishers = [p for p in self._publishers() if p.topic_type in IMAGE_CLASSES]
        if len(publishers) > self._known_publishers:  # a newcomer gets time for its first frame
            self.last_frame = time.monotonic()
        self._known_publishers = len(publishers)
        if not publishers:
            return
        # A killed publisher stays listed for a while. If ours is silent, give another type its turn.
        kinds = sorted({p.topic_type for p in publishers})
        stay = self._wanted[0] in kinds and (len(kinds) == 1 or time.monotonic() - self._heard < 2 + 3 * self.interval)
        kind = self._wanted[0] if stay else next(kind for kind in kinds if kind != self._wanted[0])
        reliable = all(p.qos_profile.reliability == ReliabilityPolicy.RELIABLE for p in publishers)
        if (kind, reliable) != self._wanted:
            self._wanted = (kind, reliable)
            self._node.destroy_subscription(self._subscription)
            self._subscription = self._subscribe()
            _log.info("%s is a %s %s", self.topic, "reliable" if reliable else "best-effort", kind)

    def is_replayed(self) -> bool:
        """By one of our tools, which wait for listeners before the first frame."""
        return any(publisher.node_name in ("usp_replay", "usp_score") for publisher in self._publishers())

    def silence(self) -> str:
        """Why no frame arrives, and what to do."""
        publishers = self._publishers()
        if not publishers:
            own = self._node.resolve_topic_name("~") + "/"
            others = [
                name
                for name, kinds in self._node.get_topic_names_and_types()
                if IMAGE_CLASSES.keys() & kinds and not name.startswith(own) and self._node.count_publishers(name)
            ]
            return f"nothing publishes {self.topic}. Image topics that exist: {', '.join(sorted(others)) or 'none'}"
        if all(p.topic_type in VIDEO_TYPES for p in publishers):
            return f"{self.topic} is H.264, H.265 or other video ({publishers[0].topic_type}). {LIVE_VIDEO_REMEDY}"
        if not any(p.topic_type in IMAGE_CLASSES for p in publishers):
            return (
                f"{self.topic} has the wrong type, {publishers[0].topic_type}; name an Image or CompressedImage topic"
            )
        if self._subscription.qos_profile.reliability == ReliabilityPolicy.RELIABLE and not self._wanted[1]:
            return f"{self.topic} is best effort, but qos_overrides asks for reliable; remove that override"
        return f"{self.topic} has a publisher, but it is silent or its frames are lost in transport. {remedy()}"

    def close(self) -> None:
        for subscription in (self._subscription, *self._infos):
            self._node.destroy_subscription(subscription)

    def _follow_latched_info(self) -> None:
        """It takes a subscription of its own, which any other publisher would warn of."""
        offered = [p.qos_profile for p in self._node.get_publishers_info_by_topic(self._info_topic, no_mangle=False)]
        if len(self._infos) == 1 and any(qos.durability == DurabilityPolicy.TRANSIENT_LOCAL for qos in offered):
            quiet = SubscriptionEventCallbacks(incompatible_qos=lambda _: None)
            subscribe = partial(self._node.create_subscription, CameraInfo, self._info_topic, event_callbacks=quiet)
            self._infos.append(subscribe(self._on_latched_info, latched()))

    def _publishers(self) -> list[Any]:
        return self._node.get_publishers_info_by_topic(self.topic, no_mangle=False)

    def _subscribe(self) -> Any:
        kind, reliable = self._wanted
        self._heard = time.monotonic()
        qos = QoSProfile(depth=2, reliability=ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT)
        # Without a callback of ours, rclpy warns of the mismatch that `follow` is about to mend.
        events = SubscriptionEventCallbacks(message_lost=self._on_lost, incompatible_qos=lambda _: None)
        return self._node.create_subscription(
            IMAGE_CLASSES[kind],
            self._name,
            self._receive,
            qos,
            event_callbacks=events,
            qos_overriding_options=self._options,
        )

    def _receive(self, message: Any) -> None:
        now = time.monotonic()
        gap = now - self.last_frame
        # One long gap is an outage, not a slow camera: the estimate grows by steps.
        self.interval = max(0.8 * self.interval, min(gap, 2 * self.interval + 0.2)) if self.frames else 0.0
        self.last_frame = self._heard = now
        self.frames += 1
        self._on_frame(message)

    def _on_lost(self, event: Any) -> None:
        self.lost += event.total_count_change


def remedy() -> str:
    variable, file = environment.profile(os.environ)
    return f"Large frames need a reliable publisher, or the camera's process started with {variable}={file}"
