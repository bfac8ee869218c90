"""Publishing a bag to a running node, at its own pace or in lockstep."""

import heapq
import importlib
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from rclpy.exceptions import InvalidTopicNameException
from rclpy.qos import QoSProfile
from rclpy.serialization import deserialize_message
from rclpy.time import Time
from rclpy.validate_full_topic_name import validate_full_topic_name
from rosgraph_msgs.msg import Clock
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from usp_ros.data.bag_reader import Bag
from usp_ros.data.bag_writer import IMAGE_TOPIC, camera_info_topic, stamp_of
from usp_ros.data.message_types import IMAGE, TYPES, types_of, was_latched
from usp_ros.data.storage import Topic
from usp_ros.errors import UspError
from usp_ros.msg import FrameStatus
from usp_ros.node.messages import STATUS_TYPE, full_name, latched
from usp_ros.tools.session import Tool

_log = logging.getLogger(__name__)
_CLOCK_PERIOD = 0.02
_LONGEST_GAP = 30.0  # seconds. A longer one is a pause in the recording, or a clock that was set.
# A new process can miss its peers' greetings. Fast DDS repeats them every 3 s, and their topics within 1 s more.
_DISCOVERY_SECONDS = 4.0


@dataclass(frozen=True)
class Playback:
    topic: str | None = None  # in the bag
    to: str | None = None
    lockstep: bool = False
    rate: float = 1.0
    loop: bool = False
    timeout: float = 600.0  # for the node to start, and for each answer
    masks: str | None = None  # the topic on which a node that is not ours answers


class Player:
    def __init__(self, tool: Tool, bag: Bag, playback: Playback) -> None:
        self._tool, self._bag, self._playback = tool, bag, playback
        self.source = bag.image_topic(playback.topic)
        self.frames, self.sent = bag.count(self.source), 0
        self._video = bag.is_video(self.source)  # it is sent decoded, which is what a node can take
        self._topics = [Topic(t.name, IMAGE) if self._video and t.name == self.source else t for t in bag.counts]
        self.node = ""  # the usp node that listens, if it is one
        self.outputs = ""  # its prefix for this camera
        self.on_status: Callable[[FrameStatus], None] = lambda _: None
        self._target = ""  # the topic that it listens to
        self._publishers: dict[Topic, Any] = {}
        self._answered: set[int] = set()
        self._origin = (0, 0.0)  # a bag time, and when it was played
        self._clock = tool.node.create_publisher(Clock, "/clock", 10)

    def bag_time(self) -> int:
        return self._origin[0] + round(1e9 * self._playback.rate * (time.monotonic() - self._origin[1]))

    def connect(self) -> None:
        """Wait until a node listens, which may first have to download its model."""
        tool, playback = self._tool, self._playback
        targets = (
            [tool.node.resolve_topic_name(playback.to)]
            if playback.to
            else [*filter(_is_valid, [self.source]), IMAGE_TOPIC]
        )
        deadline = time.monotonic() + playback.timeout

        def found() -> bool:
            return any(map(self._find_listener, targets))

        if not tool.spin_until(found, 3):
            _log.info("waiting up to %g s for a node to listen to %s", playback.timeout, targets[-1])
        if not tool.spin_until(found, deadline - time.monotonic()):
            raise UspError(
                f"no active node listened to {' or '.join(dict.fromkeys(targets))} within {playback.timeout:g} s. "
                "Start one with the same ROS_DOMAIN_ID, or name its image topic with --to."
            )
        target = self._target
        self._advertise(target)
        kind, answers = (FrameStatus, f"{self.outputs}/status") if self.node else (Image, playback.masks or "")
        self._answers = tool.node.create_subscription(kind, answers, self._on_answer, matching_qos(tool, answers))
        cameras = [topic for topic in self._topics if topic.name == self.source]
        if not tool.spin_until(lambda: self._matched(target, cameras), max(10, deadline - time.monotonic())):
            raise UspError(f"the node on {target} does not take a {cameras[0].kind}")

    def play(self, after_frame: Callable[[bytes], object] = lambda _: None, *, others_listen: bool = True) -> None:
        if others_listen or not self.node:  # only our own node can be asked whether it is ready
            self._tool.spin(_DISCOVERY_SECONDS)
        if self.node:
            self._tool.meet(self.node)
        with self._no_shedding():
            self._play_once(after_frame)
            while self._playback.loop:
                self._play_once(after_frame)

    def close(self) -> None:
        self._tool.node.destroy_subscription(self._answers)
        for publisher in (self._clock, *self._publishers.values()):
            self._tool.node.destroy_publisher(publisher)

    def _play_once(self, after_frame: Callable[[bytes], object]) -> None:
        tool, playback, stamp = self._tool, self._playback, None
        names, before = {topic.name for topic in self._publishers} - ({self.source} if self._video else set()), None
        streams = [self._bag.records(names), *([self._bag.as_images(self.source)] if self._video else [])]
        for topic, moment, raw in heapq.merge(*streams, key=lambda record: record[1]):
            if gap := before is not None and moment - before > 1e9 * _LONGEST_GAP and (moment - before) / 1e9:
                _log.warning("skipping a gap of %.0f s in the bag", gap)
            if before is None or gap or playback.lockstep:
                self._origin = (moment, time.monotonic())
            before = moment
            while not playback.lockstep and (early := (moment - self.bag_time()) / 1e9 / playback.rate) > 0:
                self._tell_time(min(moment, self.bag_time()))
                tool.spin(min(early, _CLOCK_PERIOD))
            if topic not in self._publishers:
                continue
            self._tell_time(moment)
            if topic.name != self.source:
                self._publishers[topic].publish(raw)
                continue
            # An image starts with its header.
            stamp = Time.from_msg(deserialize_message(raw[:512], Header).stamp).nanoseconds
            self._answered.clear()
            self._publishers[topic].publish(raw)
            self.sent += 1
            tool.spin(0)
            if playback.lockstep:
                self._await(stamp)
            after_frame(raw)
        if stamp is not None and not playback.loop and self.node:
            self._await(stamp)

    def _await(self, stamp: int) -> None:
        tool, timeout = self._tool, self._playback.timeout
        answers = self._answers.topic_name
        tool.spin_until(lambda: stamp in self._answered or not tool.node.count_publishers(answers), timeout)
        if stamp not in self._answered:
            cause = f"gave no answer within {timeout:g} s" if tool.node.count_publishers(answers) else "went away"
            raise UspError(f"the node {cause}, at the frame stamped {stamp / 1e9:.9f}")

    def _on_answer(self, message: Any) -> None:
        self._answered.add(stamp_of(message))
        if self.node:
            self.on_status(message)

    def _tell_time(self, moment: int) -> None:
        self._clock.publish(Clock(clock=Time(nanoseconds=moment).to_msg()))

    def _find_listener(self, target: str) -> bool:
        """Whether the awaited node subscribes to `target`; if so, note that and the node."""
        node, wanted = self._tool.node, self._playback.masks
        listeners = {full_name(s) for s in node.get_subscriptions_info_by_topic(target)}
        # An endpoint is discovered before the name of its node.
        if not listeners or any(name.endswith("_NODE_NAME_UNKNOWN_") for name in listeners):
            return False
        statuses = [name for name, kinds in node.get_topic_names_and_types() if STATUS_TYPE in kinds]
        for status in sorted(statuses):
            prefix = status.removesuffix("/status")
            if wanted and node.resolve_topic_name(wanted) != f"{prefix}/mask":
                continue
            for name in listeners & {full_name(p) for p in node.get_publishers_info_by_topic(status)}:
                if len(statuses) == 1 or self._reads(name, prefix, target):
                    self.node, self.outputs, self._target = name, prefix, target
                    return True
        self._target = target
        return bool(wanted and node.count_publishers(node.resolve_topic_name(wanted)))

    def _reads(self, node: str, prefix: str, target: str) -> bool:
        topic = self._tool.get_parameter(node, f"{prefix.rpartition('/')[2]}.topic").string_value
        siblings = self._tool.get_parameter(node, "cameras").string_array_value
        return len(siblings) == 1 or target.endswith(topic)

    def _matched(self, target: str, cameras: list[Topic]) -> bool:
        endpoints = self._tool.node.get_subscriptions_info_by_topic(target)
        ready = any(s.topic_type == cameras[0].kind and self.node in ("", full_name(s)) for s in endpoints)
        return ready and self._publishers[cameras[0]].get_subscription_count() > 0

    def _advertise(self, target: str) -> None:
        renamed = {self.source: target, camera_info_topic(self.source): camera_info_topic(target)}
        for topic in self._topics:
            name = renamed.get(topic.name, topic.name)
            # Recorded outputs would pass for the node's own, and a recorded clock would fight ours.
            taken = name in ("/clock", self._playback.masks) or (self.node and name.startswith(f"{self.node}/"))
            if taken or (topic.name not in renamed and name in renamed.values()):
                continue
            if not _is_valid(name):
                _log.warning("not replaying %s: ROS 2 allows no such name", name)
            elif (kind := _installed(topic)) is None:
                _log.warning("not replaying %s: its type %s is not installed, or has other fields", name, topic.kind)
            else:
                qos = latched(100) if was_latched(topic) and topic.name != self.source else QoSProfile(depth=10)
                self._publishers[topic] = self._tool.node.create_publisher(kind, name, qos)

    @contextmanager
    def _no_shedding(self) -> Iterator[None]:
        """In lockstep, timing must not decide which frames are learned from."""
        tool = self._tool
        sheds = self._playback.lockstep and self.node and tool.get_parameter(self.node, "shed_learning").bool_value
        try:
            if sheds:
                tool.set_parameter(self.node, "shed_learning", False)
            yield
        finally:
            if sheds:
                with suppress(UspError):  # the node may have gone first
                    tool.set_parameter(self.node, "shed_learning", True, timeout=1)


def matching_qos(tool: Tool, topic: str) -> QoSProfile:
    publishers = tool.node.get_publishers_info_by_topic(topic)
    offered = {"reliability": publishers[0].qos_profile.reliability} if publishers else {}
    return QoSProfile(depth=20, **offered)


def _is_valid(name: str) -> bool:
    with suppress(InvalidTopicNameException):
        return validate_full_topic_name(name if name.startswith("/") else f"/{name}")
    return False


def _installed(topic: Topic) -> Any | None:
    """ROS 1 has types of the same names as ROS 2's, with other fields."""
    if topic.encoding == "ros1" and topic.kind in TYPES.fielddefs and types_of(topic) is not TYPES:
        return None
    with suppress(ImportError, AttributeError, ValueError):
        package, _, name = topic.kind.split("/")
        return (
            getattr(importlib.import_module(f"{package}.msg"), name) if topic.encoding in ("cdr", "ros1", "") else None
        )
    return None
