"""QoS overrides, through ROS's standard `qos_overrides.TOPIC.publisher.POLICY` parameters."""

from collections.abc import Iterable

from rclpy.qos import QoSPolicyKind
from rclpy.qos_overriding_options import QoSOverridingOptions

from usp_ros.declare import refuse_unknown


class Overrides:
    def __init__(self, parameter_names: Iterable[str]) -> None:
        self._given = [name for name in parameter_names if name.startswith("qos_overrides.")]
        self._known: set[str] = set()

    def options(self, topic: str, entity: str) -> QoSOverridingOptions:
        """Only the policies that the user gave: a declared one is fixed, and could no longer follow the camera."""
        policies = {f"qos_overrides.{topic}.{entity}.{policy.name.lower()}": policy for policy in QoSPolicyKind}
        self._known |= policies.keys()
        return QoSOverridingOptions([policy for name, policy in policies.items() if name in self._given])

    def refuse_unused(self) -> None:
        refuse_unknown(self._given, self._known)
