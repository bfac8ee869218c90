"""Building messages, and the QoS that they travel with."""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import ColorRGBA, Header

from usp_ros.data.bag_writer import image_fields
from usp_ros.msg import Labels
from usp_ros.palette import palette

IMAGE_CLASSES = {"sensor_msgs/msg/Image": Image, "sensor_msgs/msg/CompressedImage": CompressedImage}
STATUS_TYPE = "usp_ros/msg/FrameStatus"


def latched(depth: int = 1) -> QoSProfile:
    return QoSProfile(depth=depth, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def image_message(header: Header, pixels: np.ndarray) -> Image:
    # Anything but an array.array is checked byte by byte, which takes half a second at 1080p.
    data = array.array("B")
    data.frombytes(np.ascontiguousarray(pixels).data.cast("B"))
    message = Image(header=header, **image_fields(pixels))
    message.data = data
    return message


def labels_message(names: Sequence[str]) -> Labels:
    colours = [ColorRGBA(r=r, g=g, b=b, a=1.0) for r, g, b in (palette(names)[: len(names)] / 255).tolist()]
    return Labels(ids=list(range(len(names))), names=list(names), colors=colours)


def label_info_message(names: Sequence[str]) -> Any | None:
    """None where vision_msgs is not installed."""
    try:
        from vision_msgs.msg import LabelInfo, VisionClass
    except ImportError:
        return None
    return LabelInfo(class_map=[VisionClass(class_id=index, class_name=name) for index, name in enumerate(names)])


def full_name(endpoint: Any) -> str:
    return f"{endpoint.node_namespace.rstrip('/')}/{endpoint.node_name}"
