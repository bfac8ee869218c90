"""One real node over DDS, and whatever cameras send it."""

import signal
import subprocess
import sys

import cv2
import numpy as np
import psutil
import pytest
from diagnostic_msgs.msg import DiagnosticStatus
from encodings_of import COLOUR, compressed, raw
from helpers import predict
from rcl_interfaces.srv import DescribeParameters
from ros_helpers import BEST_EFFORT, RunningNode, header, pixels
from scenes import mud
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import String

from usp_ros.data.demo_drive import CLASSES
from usp_ros.errors import SettingError
from usp_ros.msg import Labels
from usp_ros.node.messages import latched

pytestmark = pytest.mark.ros


@pytest.fixture(scope="module")
def running(tool, tmp_path_factory):
    # Simulated time with no /clock: nothing may depend on the ROS clock moving.
    with RunningNode(tool, tmp_path_factory.mktemp("node"), use_sim_time=True, shed_learning=False) as node:
        yield node.start_camera()


@pytest.fixture
def node(running):
    running.set("mode", "adapt")
    assert running.call("reset").success
    return running if running.camera else running.start_camera()


@pytest.fixture(scope="module")
def full_hd(drives):
    return cv2.resize(drives["clear"][0].image, (1920, 1080))


def test_every_output_at_1080p(node, full_hd, make_adapter):
    encodings = {
        "confidence": "mono8",
        "entropy": "32FC1",
        "overlay": "rgb8",
        "entropy_color": "rgb8",
        "prompt": "rgb8",
    }
    heard = {topic: node.listen(f"camera/{topic}") for topic in encodings}
    node.meet()
    status, mask = node.send(full_hd)
    node.until(lambda: all(heard.values()))
    for topic, (message,) in heard.items():
        assert (message.header, message.encoding) == (status.header, encodings[topic])
        assert pixels(message).shape[:2] == (1080, 1920)
        node.unlisten()
    assert np.array_equal(mask, predict(make_adapter(), full_hd).mask)
    entropy, confidence = pixels(heard["entropy"][0]), pixels(heard["confidence"][0])
    assert entropy.mean() == pytest.approx(status.mean_entropy, abs=0.005) and 0 <= entropy.min() < entropy.max() <= 1
    assert confidence[entropy < 0.02].min() > 245 > confidence[entropy > 0.3].max()
    road = pixels(heard["overlay"][0])[mask == 0].astype(int) - full_hd[mask == 0] // 2
    assert (road == (64, 32, 64)).all()
    assert status.trusted and status.learned and (status.method, status.preset) == ("usp", "realtime")


def test_labels_are_latched_and_camera_info_is_passed_on(node):
    labels, legend = node.listen("labels", Labels, latched()), node.listen("legend", Image, latched())
    node.until(lambda: labels and legend)
    assert (labels[0].names, list(labels[0].ids)) == (CLASSES, list(range(9)))
    assert round(255 * labels[0].colors[0].r) == 128 and tuple(pixels(legend[0])[10, 10]) == (128, 64, 128)
    infos, info = node.listen("camera/camera_info", CameraInfo), CameraInfo(header=header(), width=77)
    publisher = node.tool.node.create_publisher(CameraInfo, f"{node.space}/front/camera_info", 5)
    assert node.until(lambda: publisher.publish(info) or infos)[0] == info


def test_every_encoding_gives_the_mask_of_the_same_picture(node, drives):
    node.set("mode", "frozen")
    picture = drives["clear"][0].image
    _, expected = node.send(picture)
    for encoding in COLOUR:
        _, mask = node.send(raw(picture, encoding, padding=3, big_endian=encoding.endswith("16")))
        assert (mask == expected).mean() > 0.97, encoding
    grey = picture[..., :1].repeat(3, axis=2)
    assert all(
        np.array_equal(node.send(raw(grey, encoding))[1], node.send(grey)[1]) for encoding in ("mono8", "mono16")
    )


def test_12_bit_frames_get_the_hint_and_the_setting_helps(node, fog):
    status, _ = node.send(raw(fog[0], "rgb16", bits=12))
    assert not status.trusted and not status.learned and "set camera.bit_depth" in node.log
    node.set("camera.bit_depth", 12)
    assert node.send(raw(fog[1], "rgb16", bits=12))[0].trusted
    node.set("camera.bit_depth", 16)


def test_bad_frames_are_logged_once_counted_and_survived(node, fog):
    before = int(node.health("camera")[1]["bad frames"])
    truncated = raw(fog[0], "rgb8")
    truncated.data = truncated.data[:100]
    bad = {"depth image": np.zeros((9, 9), np.float32), "truncated": truncated, "is empty": Image()}
    for number, (reason, frame) in enumerate(bad.items()):
        statuses = [node.send(frame)[0] for _ in range(3)]
        assert all(s.refused and not s.trusted and not s.learned and reason in s.reason for s in statuses)
        assert node.log.count(reason) == 1 and node.send(fog[number])[0].trusted
    node.tool.spin(0.5)
    assert int(node.health("camera")[1]["bad frames"]) == before + 9


def test_sizes_may_change_and_stamps_may_do_anything(node, fog):
    for second, size in zip([50, 50, 0, 7, 3], [(320, 192), (101, 333), (1, 1), (2000, 20), (320, 192)], strict=True):
        assert node.send(cv2.resize(fog[0], size), header(second))[1].size == size[0] * size[1]


def test_a_camera_that_restarts_with_another_qos_or_type_is_followed(node, full_hd, fog):
    node.start_camera(qos=BEST_EFFORT)
    assert node.send(full_hd)[1].shape == (1080, 1920)
    node.stop_camera()
    node.start_camera(CompressedImage)
    for codec, declared in (("jpeg", "bgr8; jpeg compressed bgr8"), ("png", "")):
        assert node.send(compressed(fog[0], codec, declared))[1].shape == (192, 320)
    node.stop_camera()


def test_silence_is_explained(node):
    node.start_camera(topic=node.topic)
    assert "PROFILES_FILE=" in node.health("camera", "lost in transport")[0].message
    node.stop_camera()
    other = node.tool.node.create_publisher(Image, "/elsewhere/image", 1)
    assert node.health("camera", "exist: /elsewhere/image")[0].level == DiagnosticStatus.ERROR
    wrong = node.tool.node.create_publisher(String, node.topic, 1)
    node.health("camera", "wrong type, std_msgs/msg/String")
    assert "nothing publishes" in node.log and "wrong type" in node.log
    for publisher in (other, wrong):
        node.tool.node.destroy_publisher(publisher)


def test_a_stalled_subscriber_holds_nothing_up(node, full_hd, tmp_path):
    script = f"""
import os, signal
from sensor_msgs.msg import Image
from usp_ros.tools.session import open_tool
stall = lambda _: os.kill(os.getpid(), signal.SIGSTOP)
with open_tool("stalled") as tool:
    tool.node.create_subscription(Image, "{node.name}/camera/overlay", stall, 5)
    tool.spin(60)
"""
    node.set("mode", "frozen")
    listener = subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path)
    try:
        node.until(lambda: node.send(full_hd) and psutil.Process(listener.pid).status() == psutil.STATUS_STOPPED)
        assert all(node.send(full_hd)[1] is not None for _ in range(15))
    finally:
        listener.send_signal(signal.SIGCONT)
        listener.terminate()
        listener.wait()


def test_modes_and_services(node, fog, make_adapter):
    source = predict(make_adapter(method="source"), fog[9]).mask
    statuses = [node.send(image)[0] for image in fog[:6]]
    assert np.diff([status.model_revision for status in statuses]).tolist() == [1] * 5 and statuses[-1].loss > 0
    assert node.call("save").success
    node.set("mode", "frozen")
    status, adapted = node.send(fog[9])
    assert not status.learned and not np.array_equal(adapted, source)

    for service in ("reset", "rollback"):
        assert node.call(service).success
        status, mask = node.send(fog[9])
        assert np.array_equal(mask, source) and f"revision {status.model_revision}" in status.events[0]
        assert node.call("load").success and np.array_equal(node.send(fog[9])[1], adapted)

    node.set("state_name", "absent")
    refused = node.call("load")
    assert not refused.success and "no saved state" in refused.message and np.array_equal(node.send(fog[9])[1], adapted)
    node.set("state_name", "state")

    node.set("mode", "shadow")
    beside = node.listen("camera/adapted_overlay")
    node.meet()
    node.send(fog[8])
    status, mask = node.send(fog[9])
    assert np.array_equal(mask, source) and status.learned and status.disagreement > 0.02 and node.until(lambda: beside)


def test_a_step_that_goes_too_far_shows_in_status_log_and_diagnostics(node, fog):
    node.set("prompt_learning_rate", 10)
    status = [node.send(image)[0] for image in fog[:2]][1]
    node.set("prompt_learning_rate", 0.1)
    assert "went too far" in status.events[-1] and status.events[-1] in node.log
    assert node.until(lambda: "rate reductions" in node.health("adaptation")[1])


def test_a_blind_camera_gives_no_class_and_no_confidence_and_a_warning(node, fog):
    confidence = node.listen("camera/confidence")
    confidence.clear()
    node.meet()
    status, mask = node.send(mud(fog[0], 0))
    assert (mask == 255).all() and not pixels(node.until(lambda: confidence)[0]).any()
    assert not (status.trusted or status.learned or status.refused)
    node.unlisten()
    assert node.health("camera", "blind")[0].level == DiagnosticStatus.WARN
    assert node.send(fog[0])[0].trusted


def test_parameters_are_described_and_checked(node):
    (rate,) = node.tool.call(
        f"{node.name}/describe_parameters", DescribeParameters, names=["learning_rate"]
    ).descriptors
    assert rate.description and rate.floating_point_range[0].to_value == 1
    for name, value, reason in [
        ("model", "other", "clean up first"),
        ("mode", "fast", "adapt, frozen, shadow"),
        ("learn_every", 0, "learn_every"),
        ("state_name", "../up", "plain file name"),
    ]:
        with pytest.raises(SettingError, match=reason):
            node.set(name, value)


def test_label_info_for_nav2(node):
    vision = pytest.importorskip("vision_msgs.msg", reason="vision_msgs is not installed")
    heard = node.listen("label_info", vision.LabelInfo, latched())
    assert [(c.class_id, c.class_name) for c in node.until(lambda: heard)[0].class_map] == list(enumerate(CLASSES))
