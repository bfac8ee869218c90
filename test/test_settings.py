import re
import subprocess
import sys

import pytest
import yaml
from helpers import ROOT

from usp_ros.cli.main import COMMANDS
from usp_ros.cli.remedies import explain
from usp_ros.errors import SettingError
from usp_ros.node import environment
from usp_ros.node.parameters import configuration, unused_files
from usp_ros.palette import CITYSCAPES
from usp_ros.settings import Settings


def test_the_paper_preset_has_the_papers_values():
    paper = Settings(preset="paper")
    assert (paper.learning_rate, paper.adam_beta1, paper.teacher_momentum, paper.confidence_threshold) == (
        3e-4,
        0.9,
        0.99,
        0.69,
    )
    assert (paper.prompt, paper.prompt_keep, paper.prompt_threshold, paper.prompt_pace) == ("M", 0.5, 0.85, 0.01)
    assert (paper.consistency_weight, paper.prompt_learning_rate) == (1, 3e-4)
    assert not (paper.one_pass or paper.guard or paper.weather_reset or paper.source_pull or paper.statistics_weight)


def test_the_user_wins_over_method_and_preset():
    rates = [
        Settings(**{"preset": "paper", "method": "cotta"} | more).learning_rate
        for more in ({}, {"learning_rate": "1e-4"})
    ]
    assert rates == [7.5e-6, 1e-4]


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("lerning_rate", 1, "did you mean 'learning_rate'"),
        ("learning_rate", "nan", "must be a number"),
        ("learning_rate", -1, "takes 0 to 1"),
        ("learn_every", 1.5, "whole number"),
        ("guard", "maybe", "true or false"),
        ("size", "960*540", "WIDTHxHEIGHT"),
        ("size", "99999x540", "32 to 8192"),
        ("scales", [], "must not be empty"),
    ],
)
def test_a_wrong_setting_is_named(name, value, reason):
    with pytest.raises(SettingError, match=reason) as error:
        Settings(**{name: value})
    assert name in str(error.value)


@pytest.mark.parametrize(("method", "name"), [("tent", "prompt"), ("vdp", "learning_rate"), ("source", "scales")])
def test_a_setting_that_the_method_does_not_use_is_refused(method, name):
    with pytest.raises(SettingError, match=f"method {method} does not use {name}.*usp"):
        Settings(method=method, **{name: getattr(Settings(), name)})


def test_the_layers_import_only_downwards():
    upper = ("usp_ros.tools", "usp_ros.bench", "usp_ros.cli")
    ros = ("rclpy", "cv_bridge", "usp_ros.msg", "usp_ros.node.")
    barred = {"node": upper, "bench": ros} | dict.fromkeys(("model", "adapt", "runtime", "data"), upper + ros)
    for folder, names in barred.items():
        files = list((ROOT / "usp_ros" / folder).rglob("*.py"))
        imported = {name for file in files for name in re.findall(r"^ *(?:from|import) (\S+)", file.read_text(), re.M)}
        assert imported and not [name for name in imported if name.startswith(names)], folder


def test_a_bag_is_written_and_scored_without_ros(acdc, tmp_path):
    for words in (["bag", acdc, "bag"], ["evaluate", "bag", "--model", "demo", "--method", "source"]):
        ended = without(["rclpy", "cv_bridge", "sensor_msgs", "usp_ros.msg"], words, tmp_path)
        assert ended.returncode == 0, ended.stderr
    assert "night" in ended.stdout


def test_the_shipped_parameter_file_holds_the_defaults():
    values = yaml.safe_load((ROOT / "config/usp.yaml").read_text())["/**"]["ros__parameters"]
    values |= {f"camera.{name}": value for name, value in values.pop("camera").items()}
    assert configuration(values) == configuration({})
    assert configuration(values | {"method": "source"}) == configuration({"method": "source"})


@pytest.mark.parametrize(
    ("key", "used"),
    [
        ("/**", True),
        ("/car/usp", True),
        ("car/usp", True),
        ("/**/usp", True),
        ("/*/usp", True),
        ("usp", False),
        ("/*", False),
    ],
)
def test_a_parameter_file_for_another_node_is_found(tmp_path, key, used):
    (file := tmp_path / "p.yaml").write_text(yaml.safe_dump({key: {"ros__parameters": {"mode": "shadow"}}}))
    assert unused_files("/car/usp", ["--ros-args", "--params-file", str(file)]) == [str(file)] * (not used)


def test_nav2_lists_every_class_once():
    layer = yaml.safe_load((ROOT / "config/nav2.yaml").read_text())["local_costmap"]["local_costmap"]["ros__parameters"]
    source = layer["semantic_segmentation_layer"]["camera"]
    assert sorted(name for kind in source["class_types"] for name in source[kind]["classes"]) == sorted(CITYSCAPES)
    costs = {name: source[kind]["max_cost"] for kind in source["class_types"] for name in source[kind]["classes"]}
    assert costs["traffic light"] == costs["traffic sign"] == costs["vegetation"] == costs["sky"] == 0
    assert costs["person"] == costs["pole"] == 254 and source["use_cost_selection"]


def test_the_version_is_the_packages(usp):
    version = usp("--version").split()[1]
    assert f'version = "{version}"' in (ROOT / "pyproject.toml").read_text()
    assert f"<version>{version}<" in (ROOT / "package.xml").read_text()


def test_the_reference_is_up_to_date():
    assert subprocess.run([sys.executable, ROOT / "scripts/write_reference.py", "--check"]).returncode == 0


def test_the_profile_yields_to_the_users_and_never_widens_the_range():
    assert not any("PROFILES" in name for name in environment.defaults({"FASTRTPS_DEFAULT_PROFILES_FILE": "mine.xml"}))
    assert environment.profile({})[1].endswith("network.xml")
    assert environment.profile({"ROS_LOCALHOST_ONLY": "1"})[1].endswith("localhost.xml")
    theirs = {"ROS_STATIC_PEERS": "car", "FASTDDS_DEFAULT_PROFILES_FILE": "mine.xml", "ROS_DOMAIN_ID": "42"}
    private = environment.loopback(theirs)
    assert all(private[name] != value for name, value in theirs.items())
    assert private["ROS_AUTOMATIC_DISCOVERY_RANGE"] == "LOCALHOST"


def without(modules, words, folder):
    script = f"import sys; sys.modules.update(dict.fromkeys({modules})); from usp_ros.cli.main import main; main()"
    return subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True, cwd=folder)


def test_a_missing_torch_or_a_numpy_clash_gives_the_remedy(tmp_path):
    ended = without(["torch"], ["node"], tmp_path)
    assert ended.returncode == 1 and "python:=" in ended.stderr and "Traceback" not in ended.stderr
    assert "constraints-numpy1.txt" in explain(ImportError("numpy.core.multiarray failed to import"))


def test_speed_runs_without_ros_and_gives_null_for_a_missing_peer(tmp_path):
    absent = ["rclpy", "cv_bridge", "sensor_msgs", "rosbags", "psutil", "PIL", "matplotlib", "onnxruntime", "openvino"]
    ended = without(
        absent, ["speed", "--shape", "b0", "--size", "96x64", "--seconds", "0.1", "--json", "s.json"], tmp_path
    )
    assert ended.returncode == 0 and "random weights" in ended.stdout, ended.stderr
    result = yaml.safe_load((tmp_path / "s.json").read_text())
    times = result["models"]["b0"]["times"]
    assert times["openvino_fp32"] is None and times["plain_paper_step"]["samples"] == 1
    assert result["models"]["b0"]["peak_memory_mb"] > 100
    assert result["forward_vs_stock"] == pytest.approx(times["stock_fp32"]["p50_ms"] / times["forward"]["p50_ms"])


@pytest.mark.parametrize("command", [module.__name__.rpartition(".")[2] for module in COMMANDS])
def test_every_command_has_help_and_is_in_the_manual(usp, command):
    assert f"usage: usp {command}" in usp(command, "--help")
    assert f"`usp {command}" in (ROOT / "docs/reference.md").read_text()
