"""The node's publishers, and the worker's way in and out of ROS."""

import copy
import io
import logging
import time
from collections import Counter, deque
from contextlib import redirect_stderr
from typing import Any

import numpy as np
from rclpy.node import Node
from rclpy.qos import QoSProfile
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from usp_ros.adapt.adapter import Adapter, Decision
from usp_ros.adapt.prediction import Prediction
from usp_ros.data.decode import decode, has_16_bit_words
from usp_ros.msg import FrameStatus
from usp_ros.node.messages import image_message, label_info_message, labels_message, latched
from usp_ros.node.qos import Overrides
from usp_ros.node.recorder import Recorder
from usp_ros.node_settings import CameraSettings
from usp_ros.palette import legend
from usp_ros.render import PICTURES, Painter
from usp_ros.runtime.slots import Arrival

_log = logging.getLogger(__name__)
_TOPICS = {"mask": Image, "status": FrameStatus, "camera_info": CameraInfo} | dict.fromkeys(PICTURES, Image)
_RECORDED_PICTURES = ("confidence", "overlay")


def _load_bridge() -> Any:
    """A cv_bridge that was compiled for another NumPy only prints a complaint as it loads, and may crash later."""
    with redirect_stderr(io.StringIO()) as printed:
        from cv_bridge import CvBridge
    if "_ARRAY_API" in printed.getvalue():
        raise ImportError(printed.getvalue())
    return CvBridge()


_bridge = _load_bridge()


class Tally:
    """One camera's figures, for diagnostics."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.latencies: deque[float] = deque(maxlen=200)
        self.status: FrameStatus | None = None
        self.events: deque[str] = deque(maxlen=64)


class Outputs:
    def __init__(self, node: Node, adapter: Adapter, cameras: dict[str, CameraSettings], overrides: Overrides) -> None:
        self._node, self._adapter, self._overrides = node, adapter, overrides
        self.cameras = cameras
        self.recorder: Recorder | None = None
        self.tallies = {name: Tally() for name in cameras}
        labels = adapter.network.checkpoint.labels
        self._painter = Painter(labels, adapter.network.device)
        self._all: list[Any] = []
        self._publishers: dict[str, dict[str, Any]] = {}
        self._constants = {
            "labels": labels_message(labels),
            "label_info": label_info_message(labels),
            "legend": image_message(Header(), legend(labels)),
        }
        self._latency: dict[str, float] = {}
        self.latched_infos: dict[str, CameraInfo] = {}
        self._informed: set[str] = set()  # the cameras whose info has been passed on since their last mask

    def open(self) -> None:
        for topic, message in self._constants.items():
            if message is not None:
                self._publisher(type(message), topic, latched()).publish(message)
        self._publishers = {
            name: {
                topic: self._publisher(kind, f"{name}/{topic}", QoSProfile(depth=5)) for topic, kind in _TOPICS.items()
            }
            for name in self.cameras
        }

    def close(self) -> None:
        for publisher in self._all:
            self._node.destroy_publisher(publisher)

    def start_recording(self, recorder: Recorder) -> None:
        self.recorder = recorder
        recorder.add(self._node.resolve_topic_name("~/labels"), self._constants["labels"])

    def pass_on(self, camera: str, info: CameraInfo) -> None:
        self._informed.add(camera)
        self._send(camera, "camera_info", info)

    def decode(self, arrival: Arrival) -> np.ndarray:
        return decode(arrival.message, self.cameras[arrival.camera].bit_depth, _bridge.imgmsg_to_cv2)

    def refuse(self, arrival: Arrival, reason: str) -> None:
        _log.warning("%s: refused a frame: %s", arrival.camera, reason, extra={"kind": (arrival.camera, reason[:16])})
        self.tallies[arrival.camera].counts["bad"] += 1
        self._send_status(arrival, refused=True, reason=reason, model_revision=self._adapter.revision)

    def send_mask(self, arrival: Arrival, prediction: Prediction) -> None:
        self._send(arrival.camera, "mask", image_message(arrival.message.header, prediction.mask))
        self._latency[arrival.camera] = time.monotonic() - arrival.time

    def send_rest(self, arrival: Arrival, prediction: Prediction, decision: Decision) -> None:
        camera, tally, reason = arrival.camera, self.tallies[arrival.camera], decision.distrust
        if prediction.look.dark and has_16_bit_words(arrival.message) and self.cameras[camera].bit_depth > 10:
            reason += f"; if the camera puts 10 or 12 bits in 16-bit words, set {camera}.bit_depth"
            _log.warning("%s: %s", camera, reason, extra={"kind": (camera, "bit depth")})
        tally.counts.update(masks=1, learned=decision.sample is not None, shed=decision.shed, rested=decision.rests)
        tally.latencies.append(self._latency[camera])
        self._send_status(
            arrival,
            trusted=not reason,
            reason=reason,
            latency_ms=1e3 * self._latency[camera],
            network_ms=1e3 * prediction.network_seconds,
            mean_entropy=prediction.mean_entropy,
            learned=decision.sample is not None,
            shedding=decision.shed,
            model_revision=prediction.revision,
            disagreement=prediction.disagreement,
        )
        if camera in self.latched_infos and camera not in self._informed:  # sent once, but wanted with each mask
            info = copy.deepcopy(self.latched_infos[camera])
            info.header.stamp = arrival.message.header.stamp
            self._send(camera, "camera_info", info)
        self._informed.discard(camera)
        recorded = _RECORDED_PICTURES if self.recorder else ()
        wanted = [
            name for name in PICTURES if name in recorded or self._publishers[camera][name].get_subscription_count()
        ]
        for name, picture in self._painter.paint(prediction, wanted).items():
            self._send(camera, name, image_message(arrival.message.header, picture))

    def _send_status(self, arrival: Arrival, **fields: Any) -> None:
        adapter, tally = self._adapter, self.tallies[arrival.camera]
        while adapter.events:  # they concern the shared model, so every camera tells of them
            event = str(adapter.events.popleft())
            for each in self.tallies.values():
                each.events.append(event)
        tally.counts["skipped"] += arrival.skipped
        tally.status = FrameStatus(
            header=arrival.message.header,
            frames_skipped=arrival.skipped,
            loss=adapter.loss,
            events=list(tally.events),
            method=adapter.settings.method,
            preset=adapter.settings.preset,
            mode=adapter.settings.mode,
            **fields,
        )
        tally.events.clear()
        self._send(arrival.camera, "status", tally.status)

    def _send(self, camera: str, topic: str, message: Any) -> None:
        publisher = self._publishers[camera][topic]
        publisher.publish(message)
        if recorder := self.recorder:
            recorder.add(publisher.topic_name, message)

    def _publisher(self, kind: type, topic: str, qos: QoSProfile) -> Any:
        options = self._overrides.options(self._node.resolve_topic_name(f"~/{topic}"), "publisher")
        self._all.append(self._node.create_publisher(kind, f"~/{topic}", qos, qos_overriding_options=options))
        return self._all[-1]
