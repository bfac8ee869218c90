"""What the two launch files share. It runs in the Python of `ros2 launch`, which may have no torch."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launch.actions import DeclareLaunchArgument, Shutdown
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

from launch import LaunchContext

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


def usp(given: Mapping[str, str], arguments: Sequence[str], **options: Any) -> Node:
    """One `usp` command, under the chosen Python."""
    if given["python"]:
        python = Path(given["python"]).expanduser().absolute()
        python = python / "bin" / "python" if python.is_dir() else python
        if not python.is_file():
            raise ValueError(f"python:={given['python']} is neither a venv nor an interpreter")
        options["prefix"] = shlex.quote(str(python))
    return Node(package="usp_ros", executable="usp", arguments=list(arguments), output="screen", **options)


def end_on_failure(event: Any, context: LaunchContext) -> None:
    """A failure must show in the exit status of `ros2 launch`, and only an exception does that."""
    if event.returncode and not context.is_shutdown:
        raise RuntimeError(f"{event.process_name} failed; its message is above")


def end_launch(event: Any, context: LaunchContext) -> Shutdown | None:
    end_on_failure(event, context)
    return None if context.is_shutdown else Shutdown()


def usp_node(given: Mapping[str, str], parameters: Mapping[str, Any], **options: Any) -> Node:
    files = [str(Path(given["params_file"]).expanduser())] if given["params_file"] else []
    if files and not Path(files[0]).is_file():  # launch_ros would only warn, and run on the defaults
        raise ValueError(f"params_file {files[0]} does not exist")
    chosen = {name: given[name] for name in ("model", "method", "preset", "device", "size")} | dict(parameters)
    typed = {name: ParameterValue(value, value_type=type(value)) for name, value in chosen.items() if value != ""}
    return usp(given, ["node"], parameters=[*files, *([typed] if typed else [])], on_exit=end_launch, **options)
