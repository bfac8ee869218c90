"""The node, and on request a bag to feed it and RViz to watch it."""

from pathlib import Path

from launch.actions import OpaqueFunction
from launch_ros.actions import Node

from launch import LaunchContext, LaunchDescription
from usp_ros.node import launching

ARGUMENTS = launching.NODE_ARGUMENTS | {
    "mode": ("", "adapt if empty, frozen or shadow."),
    "image_topic": ("", "The camera's Image or CompressedImage topic. /camera/image_raw if empty."),
    "namespace": ("", "The node's namespace."),
    "use_sim_time": ("", "true or false. If empty, true with a bag."),
    "bag": ("", "A bag to play once the node is ready."),
    "bag_topic": ("", "The camera's topic in a bag that has several."),
    "rate": ("1.0", "Times the bag's recorded pace."),
    "loop": ("false", "Play the bag again and again."),
    "rviz": ("false", "Open RViz with camera, overlay, entropy, prompt and legend."),
}
LAYOUT = Path(__file__).parents[1] / "config" / "usp.rviz"
SHOWN = ("camera/overlay", "camera/entropy_color", "camera/prompt", "legend")


def actions(context: LaunchContext) -> list[Node]:
    given = launching.values(context, ARGUMENTS)
    namespace, topic = given["namespace"], given["image_topic"]
    parameters: dict[str, object] = {"mode": given["mode"], "camera.topic": topic}
    if given["use_sim_time"] or given["bag"]:
        parameters["use_sim_time"] = not given["use_sim_time"] or launching.flag(given, "use_sim_time")
    started = [launching.usp_node(given, parameters, namespace=namespace)]
    if given["bag"]:
        replay = ["replay", given["bag"], "--rate", given["rate"], *(["--loop"] * launching.flag(given, "loop"))]
        replay += [f"{option}={value}" for option, value in (("--to", topic), ("--topic", given["bag_topic"])) if value]
        started.append(launching.usp(given, replay, namespace=namespace, on_exit=launching.end_on_failure))
    if launching.flag(given, "rviz"):
        remappings = [("/camera/image_raw", topic or "/camera/image_raw"), *((f"/usp/{n}", f"usp/{n}") for n in SHOWN)]
        layout = ["-d", str(LAYOUT)]
        started.append(
            Node(package="rviz2", executable="rviz2", namespace=namespace, arguments=layout, remappings=remappings)
        )
    return started


def generate_launch_description() -> LaunchDescription:
    return LaunchDescription([*launching.declare(ARGUMENTS), OpaqueFunction(function=actions)])
