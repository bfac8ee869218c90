"""Compressed and run-length topics, `usp view`, `usp control`, and a bag of two cameras, against a real node."""

import http.client
import json
import re
import socket
import struct
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

pytest.importorskip("rclpy", reason="ROS 2 is not installed")

from helpers import USP, patched, write_two_cameras
from ros_helpers import RunningNode, pixels
from sensor_msgs.msg import CompressedImage
from test_replay import run

from usp_ros.data.bag_reader import Bag
from usp_ros.data.decode import decode, decode_mask
from usp_ros.msg import Labels
from usp_ros.node.messages import latched

pytestmark = pytest.mark.ros


@pytest.fixture(scope="module")
def node(tool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    chosen = {"class_map": ["road=road+sidewalk", "<img>=pole"], "mode": "shadow"}
    with RunningNode(tool, folder, shed_learning=False, record=str(folder / "recorded"), **chosen) as running:
        running.folder = folder
        yield running.start_camera()


def test_pictures_come_compressed_and_the_mask_as_autowares_runs(node, fog):
    plain = {name: node.listen(f"camera/{name}") for name in ("image", "overlay", "adapted_mask", "mask_rle")}
    packed = {n: node.listen(f"camera/{n}/compressed", CompressedImage) for n in ("mask", "adapted_mask", "overlay")}
    labels = node.listen("labels", Labels, latched())
    node.meet()
    status, mask = node.send(fog[0])
    node.until(lambda: labels and all((plain | packed).values()) and plain["overlay"] and plain["adapted_mask"])
    assert np.array_equal(pixels(plain["image"][0]), fog[0]) and packed["mask"][0].header == status.header
    assert np.array_equal(decode_mask(packed["mask"][0]), mask)
    assert np.array_equal(decode_mask(packed["adapted_mask"][0]), pixels(plain["adapted_mask"][0]))
    assert [packed[n][0].format for n in ("mask", "overlay")] == [
        "mono8; png compressed mono8",
        "rgb8; jpeg compressed bgr8",
    ]
    assert np.abs(decode(packed["overlay"][0]).astype(int) - pixels(plain["overlay"][0])).mean() < 5

    runs, names = list(struct.iter_unpack("<Bi", bytes(plain["mask_rle"][0].data))), labels[0].names
    theirs = np.repeat(*zip(*runs, strict=True)).reshape(plain["mask_rle"][0].height, plain["mask_rle"][0].width)
    assert names[0] == "road" and len(names) == 8
    for name, number in (("road", 9), ("building", 1), ("sky", 15)):
        assert np.array_equal(theirs == number, mask == names.index(name)) and (theirs == number).any()
    for _ in range(8):
        node.unlisten()


def test_no_mask_waits_for_a_compressed_picture(tool, tmp_path, fog):
    stalled = patched("import time, usp_ros.node.compressor as c; c.compressed_message = lambda *_: time.sleep(3600)")
    with RunningNode(tool, tmp_path, command=stalled) as node:
        heard = node.listen("camera/overlay/compressed", CompressedImage)
        node.start_camera()
        assert all(node.send(image)[1] is not None for image in fog[:6]) and not heard


@contextmanager
def viewing():
    process = subprocess.Popen([*USP, "view", "--port", "0"], stdout=subprocess.PIPE, text=True)
    try:
        yield int(re.search(r"http://127.0.0.1:(\d+)/", process.stdout.readline())[1])
    finally:
        process.terminate()
        assert process.wait(10) == 0


def test_the_view_only_shows_and_only_to_this_machine(node):
    def ask(method, path, host="localhost"):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
        connection.request(method, path, headers={"Host": f"{host}:{port}"})
        return (answer := connection.getresponse()).status, answer.read()

    with viewing() as port, socket.create_connection(("127.0.0.1", port)) as stalled:
        stalled.send(b"GET /sta")
        node.until(lambda: f"{node.name}/camera" in [camera["name"] for camera in json.loads(ask("GET", "/state")[1])])
        refused = [("POST", "/state"), ("GET", "/../server.py"), ("GET", "/picture?camera=/x&name=overlay")]
        assert [ask(*request)[0] for request in refused] == [501, 404, 404]
        assert ask("GET", "/state", "rebound.example")[0] == 403
        assert not node.tool.node.count_subscribers(f"{node.name}/camera/overlay/compressed")


def test_the_page_shows_frozen_beside_adapted_in_a_browser(node, fog, browser_page):
    def shown():
        node.send(next(frames))
        return section.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)") == [320] * 5

    frames = iter(fog * 100)
    with viewing() as port:
        browser_page.goto(f"http://localhost:{port}/")
        section = browser_page.locator("section", has_text=f"{node.name}/camera")
        node.until(shown)
        assert section.locator("img").count() == 5 and "<img>" in section.locator(".legend").inner_text()
        assert node.call("reset").success
        node.until(lambda: node.send(0 * fog[0]) and "blind" in section.locator(".trust").inner_text())
        assert "reset to the source" in section.locator(".events").inner_text()
        assert "masks" in section.locator(".figures").inner_text()
    browser_page.get_by_text("usp view does not answer").wait_for()


def test_control_does_what_the_ros2_command_did(tool, node, fog):
    def control(*words, status=0):
        ended, out = run(tool, "control", *words, "--node", node.name)
        assert ended == status and "Traceback" not in out, out
        return out

    node.send(fog[0])
    assert re.search("is active.*adaptation: OK, shadow.*steps", control("status"), re.S) and "morning" in control(
        "save", "morning"
    )
    assert (node.folder / "state/morning.safetensors").exists() and "no saved state" in control("load", status=1)
    control("mode", "adapt")
    assert node.send(fog[1])[0].mode == "adapt" and "cannot change" in control("set", "size=64x64", status=1)
    assert (
        "is inactive" in control("deactivate")
        and "found no /x" in run(tool, "control", "--node", "x", "--timeout", 1, "reset")[1]
    )
    with Bag(next((node.folder / "recorded").iterdir())) as recorded:
        assert recorded.count(f"{node.name}/camera/adapted_mask") and recorded.count(f"{node.name}/class_map")
        assert recorded.cameras() == [node.topic]


def test_a_bag_plays_all_its_cameras_and_ends_with_a_summary_and_a_score(tool, tmp_path, drives):
    write_two_cameras(tmp_path / "bag", drives)
    topics = {"camera.topic": None, "front.topic": "/left/image", "back.topic": "/rear/image_raw"}
    with RunningNode(tool, tmp_path, cameras=["back", "front"], replayed=True, **topics) as node:
        status, out = run(tool, "replay", tmp_path / "bag", "--lockstep")
        assert status == 0 and out.count(": 6 masks, 0 skipped") == 2, out
        assert f"got a mask on {node.name}/front/mask" in out and "| 6 " in out
        assert node.health("front", "no frames from the bag") and "ERROR" not in node.log
