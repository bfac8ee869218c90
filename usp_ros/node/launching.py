"""What the two launch files share. It runs in the Python of `ros2 launch`, which may have no torch."""

import math
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from launch.actions import DeclareLaunchArgument, Shutdown
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from launch import LaunchContext
from usp_ros.errors import LAUNCHED

# An empty default leaves the value to params_file, or to the node.
NODE_ARGUMENTS = {
    "model": ("", "A hub name, a folder, an mmsegmentation .pth file, or demo. The Cityscapes B5 if empty."),
    "method": ("", "usp if empty; source is the frozen model."),
    "preset": ("", "realtime if empty, or paper."),
    "device": ("", "auto if empty, cpu, cuda or cuda:N."),
    "size": ("", "The network's input: auto if empty, or WIDTHxHEIGHT."),
    "params_file": ("", "A parameter file like config/usp.yaml. The other arguments win over it."),
    "python": ("", "A venv that has torch, or its interpreter. python3 from PATH if empty."),
}
BAG_ARGUMENTS = {
    "bag_topic": ("", "The one camera to play, of a bag that has several."),
    "label_topic": ("", "The bag's labels. /drive/label if empty."),
    "label_ids": ("false", "The labels hold Cityscapes' label ids."),
}


def declare(arguments: Mapping[str, tuple[str, str]]) -> list[DeclareLaunchArgument]:
    return [
        DeclareLaunchArgument(name, default_value=value, description=text) for name, (value, text) in arguments.items()
    ]


def values(context: LaunchContext, arguments: Mapping[str, Any]) -> dict[str, str]:
    return {name: LaunchConfiguration(name).perform(context) for name in arguments}


def flag(given: Mapping[str, str], name: str) -> bool:
    if given[name].lower() not in ("true", "false", "1", "0"):
        raise ValueError(f"{name} must be true or false, not '{given[name]}'")
    return given[name].lower() in ("true", "1")


def positive(given: Mapping[str, str], name: str) -> float:
    with suppress(ValueError):
        if 0 < float(given[name]) < math.inf:
            return float(given[name])
    raise ValueError(f"{name} must be a number above 0, not '{given[name]}'")


def bag_options(given: Mapping[str, str]) -> list[str]:
    if not (bag := Path(given["bag"]).expanduser().absolute()).exists():
        raise ValueError(f"bag {bag} does not exist")
    named = {"--topic": given["bag_topic"], "--label-topic": given["label_topic"]}
    options = [f"{option}={value}" for option, value in named.items() if value]
    return [str(bag), *options, *["--label-ids"] * flag(given, "label_ids")]


def cameras(given: Mapping[str, str]) -> tuple[list[str], dict[str, Any]]:
    """The node's cameras, and the parameters that `cameras` and `image_topic` come to."""
    entries = [entry.partition("=") for entry in given["cameras"].strip("[] ").split(",") if entry.strip()]
    topics = {name.strip(): topic.strip() for name, _, topic in entries}
    names = [name.strip() for name, _, _ in entries] or _cameras_in(_params_file(given)) or ["camera"]
    if given["image_topic"] and len(names) > 1:
        raise ValueError("image_topic is for one camera; name each topic as in cameras:=front=/front/image_raw,...")
    parameters: dict[str, Any] = {"cameras": names} if entries else {}
    topics |= {names[0]: given["image_topic"]} if given["image_topic"] else {}
    return names, parameters | {f"{name}.topic": topic for name, topic in topics.items()}


def _params_file(given: Mapping[str, str]) -> Any:
    if not given["params_file"]:
        return None
    try:  # launch_ros would only warn of a missing one, and run on the defaults
        return yaml.load(Path(given["params_file"]).expanduser().read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"params_file {given['params_file']} cannot be read: {error}") from None


def _cameras_in(section: Any, key: str = "") -> list[str]:
    """Of the first section that can be the usp node's."""
    if not isinstance(section, dict):
        return []
    if key.rpartition("/")[2] in ("usp", "*", "**") and (
        named := (section.get("ros__parameters") or {}).get("cameras")
    ):
        return [name.strip() for name in named.split(",")] if isinstance(named, str) else named
    return next(filter(None, (_cameras_in(inner, name) for name, inner in section.items())), [])


def usp(given: Mapping[str, str], arguments: Sequence[str], **options: Any) -> Node:
    """One `usp` command, under the chosen Python."""
    if given["python"]:
        python = Path(given["python"]).expanduser().absolute()
        python = python / "bin" / "python" if python.is_dir() else python
        if not python.is_file():
            raise ValueError(f"python:={given['python']} is neither a venv nor an interpreter")
        options["prefix"] = shlex.quote(str(python))
    options["additional_env"] = {LAUNCHED: "1"}
    return Node(package="usp_ros", executable="usp", arguments=list(arguments), output="screen", **options)


def end_launch(event: Any, context: LaunchContext) -> Shutdown | None:
    """A failure must show in the exit status of `ros2 launch`, and only an exception does that."""
    if event.returncode and not context.is_shutdown:
        raise RuntimeError(f"{event.process_name} failed; its message is above")
    return None if context.is_shutdown else Shutdown()


def _typed(value: Any) -> ParameterValue:
    """Text stays text, whatever YAML would make of it."""
    return ParameterValue(value, value_type=None if isinstance(value, list) else type(value))


def usp_node(given: Mapping[str, str], parameters: Mapping[str, Any], **options: Any) -> Node:
    files = [str(Path(given["params_file"]).expanduser())] if given["params_file"] else []
    _params_file(given)
    chosen = {name: given[name] for name in ("model", "method", "preset", "device", "size")} | dict(parameters)
    typed = {name: _typed(value) for name, value in chosen.items() if value != ""}
    return usp(given, ["node"], parameters=[*files, *([typed] if typed else [])], on_exit=end_launch, **options)
