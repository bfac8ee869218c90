"""The launch files under ROS's own launch."""

import json
import re
import runpy
import subprocess
import sys

import pytest

# Not on `launch`: without ROS's, the repository's launch/ folder imports under that name.
pytest.importorskip("launch_ros", reason="ROS launch is not installed")
launch_pytest = pytest.importorskip("launch_pytest", reason="ROS launch_pytest is not installed")

from ament_index_python import get_package_share_path  # noqa: E402
from helpers import write_two_cameras  # noqa: E402
from launch.actions import IncludeLaunchDescription  # noqa: E402
from launch.launch_description_sources import PythonLaunchDescriptionSource  # noqa: E402

from launch import LaunchContext, LaunchDescription  # noqa: E402
from usp_ros.data.bag_writer import write_dataset  # noqa: E402
from usp_ros.data.demo_drive import demo_dataset  # noqa: E402
from usp_ros.msg import FrameStatus  # noqa: E402

pytestmark = pytest.mark.ros


@pytest.fixture
def bag(tmp_path):
    write_dataset(demo_dataset(5).select(["fog"]), tmp_path / "my drive")
    return tmp_path / "my drive"


@launch_pytest.fixture
def with_a_bag(bag):
    share = get_package_share_path("usp_ros")
    arguments = {
        "model": "demo",
        "mode": "shadow",
        "namespace": "car",
        "image_topic": "front/image",
        "params_file": str(share / "config" / "usp.yaml"),
        "python": sys.executable,
        "bag": str(bag),
        "loop": "true",
    }
    source = PythonLaunchDescriptionSource(str(share / "launch" / "usp.launch.py"))
    included = IncludeLaunchDescription(source, launch_arguments=arguments.items())
    return LaunchDescription([included, launch_pytest.actions.ReadyToTest()])


@pytest.mark.launch(fixture=with_a_bag)
def test_a_bag_plays_through_the_launched_node(tool):
    statuses = []
    tool.node.create_subscription(FrameStatus, "/car/usp/camera/status", statuses.append, 10)
    assert tool.spin_until(lambda: len(statuses) > 7, 90)
    assert statuses[-1].mode == "shadow" and tool.get_parameter("/car/usp", "use_sim_time").bool_value


def ros2_launch(folder, file, *arguments):
    command = ["ros2", "launch", "usp_ros", file, f"python:={sys.executable}", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=180)


def test_the_benchmark_scores_and_exits(bag, tmp_path):
    ended = ros2_launch(tmp_path, "benchmark.launch.py", "model:=demo", f"bag:={bag}", "json:=out.json")
    assert ended.returncode == 0 and "Traceback" not in ended.stdout + ended.stderr, ended.stdout
    assert json.loads((tmp_path / "out.json").read_text())["results"][0]["frames"] == 5


@pytest.mark.parametrize("argument", ["model:=/absent", "params_file:=/absent", "bag:=/absent"])
def test_a_mistake_ends_the_launch_with_its_cause(tmp_path, argument):
    ended = ros2_launch(tmp_path, "usp.launch.py", "model:=demo", argument)
    assert ended.returncode != 0 and "/absent" in ended.stdout + ended.stderr


@pytest.mark.parametrize("cameras", [1, 2])
def test_a_bag_runs_clean_to_its_summary_and_score(bag, drives, tmp_path, cameras):
    two = [f"bag:={write_two_cameras(tmp_path / 'two', drives)}", "cameras:=front,rear=/back/image", "namespace:=car"]
    ended = ros2_launch(tmp_path, "usp.launch.py", "model:=demo", *(two if cameras == 2 else [f"bag:={bag}"]))
    out = ended.stdout + ended.stderr
    assert ended.returncode == 0 and not any(word in out for word in ("ERROR", "WARN", "Traceback")), out
    assert out.count(" masks, ") == cameras and "mIoU" in out


def test_a_message_names_the_launch_argument(drives, tmp_path):
    ended = ros2_launch(tmp_path, "usp.launch.py", "model:=demo", f"bag:={write_two_cameras(tmp_path / 'two', drives)}")
    assert ended.returncode and "bag_topic:=" in ended.stdout and "cameras:=front=/front/image_raw," in ended.stdout


def test_rviz_is_checked_first_and_follows_the_camera_and_the_namespace(tmp_path, monkeypatch):
    module = runpy.run_path(get_package_share_path("usp_ros") / "launch/usp.launch.py")
    (tmp_path / "p.yaml").write_text("car: {usp: {ros__parameters: {cameras: [front, rear]}}}")
    context, defaults = LaunchContext(), {name: value for name, (value, _) in module["ARGUMENTS"].items()}
    context.launch_configurations.update(defaults, rviz="true", namespace="car", params_file=str(tmp_path / "p.yaml"))
    monkeypatch.setenv("AMENT_PREFIX_PATH", str(tmp_path))
    with pytest.raises(ValueError, match="usp view"):
        module["actions"](context)
    (index := tmp_path / "share/ament_index/resource_index/packages").mkdir(parents=True)
    (index / "rviz2").touch()
    rviz = module["actions"](context)[-1]
    rviz._perform_substitutions(context)
    layout, remapped = module["LAYOUT"].read_text(), dict(rviz.expanded_remapping_rules)
    assert set(re.findall("Value: (/.*)", layout)) == remapped.keys() and rviz.expanded_node_namespace == "/car"
    assert remapped["/usp/camera/image"] == "usp/front/image"
