"""Environment variables for ROS processes. Imports no ROS, so that it can run first."""

import os
import random
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

_PROFILES = Path(__file__).parents[1] / "ros"  # cameras' start scripts name this place
_PROFILE_VARIABLES = ("FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE")
_HUMBLE, _KILTED = 3, 9  # rclpy's major versions; ROS from wheels sets no ROS_DISTRO


def _release() -> int:
    return int(version("rclpy").partition(".")[0])


def profile(environment: Mapping[str, str]) -> tuple[str, str]:
    """The variable that names a Fast DDS profile, and the shipped one that does not widen the discovery range."""
    confined = environment.get("ROS_LOCALHOST_ONLY") == "1" or (
        environment.get("ROS_AUTOMATIC_DISCOVERY_RANGE") == "LOCALHOST" and _release() > _HUMBLE
    )
    file = _PROFILES / ("fastdds_localhost.xml" if confined else "fastdds_network.xml")
    return _PROFILE_VARIABLES[_release() < _KILTED], str(file)


def defaults(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add for large images, unless the user has a profile, and for ROS from wheels."""
    own_files = (Path(f"DEFAULT_{name}_PROFILES.xml").exists() for name in ("FASTDDS", "FASTRTPS"))
    added = {} if any(map(environment.get, _PROFILE_VARIABLES)) or any(own_files) else dict([profile(environment)])
    if not environment.get("AMENT_PREFIX_PATH"):
        added["AMENT_PREFIX_PATH"] = sys.prefix
    return added


def loopback(environment: Mapping[str, str]) -> dict[str, str]:
    """What to set for a private run: a domain of its own, and no traffic beyond this machine."""
    taken = environment.get("ROS_DOMAIN_ID")
    # Up to 101, a domain's ports lie below Linux's ephemeral range.
    domain = random.SystemRandom().choice([number for number in range(20, 102) if str(number) != taken])
    # A profile, a peer list or a discovery server of the user's could reach further.
    private = dict.fromkeys((*_PROFILE_VARIABLES, "ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER", "CYCLONEDDS_URI"), "") | {
        "ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST",
        "ROS_LOCALHOST_ONLY": "1" if _release() <= _HUMBLE else "",
        "ROS_DOMAIN_ID": str(domain),
    }
    return private | dict([profile(private)])


def go_private() -> None:
    os.environ.update(loopback(os.environ))


def ros_home() -> Path:
    return Path(os.environ.get("ROS_HOME") or "~/.ros").expanduser()
