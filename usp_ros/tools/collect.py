"""Playing a bag to a node, and keeping the masks that come back."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from sensor_msgs.msg import Image
from tqdm import tqdm

from usp_ros.data.bag_reader import Bag
from usp_ros.data.bag_writer import stamp_of
from usp_ros.errors import DataError
from usp_ros.msg import FrameStatus, Labels
from usp_ros.node.messages import latched
from usp_ros.node.recorder import Recorder
from usp_ros.tools.replay import Playback, Player, matching_qos
from usp_ros.tools.session import Tool


def record_masks(
    tool: Tool, bag: Bag, playback: Playback, path: Path, after_frame: Callable[[bytes], None] = lambda _: None
) -> str:
    """Write the masks to a bag at `path`, timed on the played bag's clock. Returns their topic."""
    player = Player(tool, bag, playback)
    player.connect()
    topic = tool.node.resolve_topic_name(playback.masks or f"{player.outputs}/mask")
    recorder = Recorder(path, "sqlite3", player.bag_time)
    promised: set[int] = set()
    received: set[int] = set()

    def on_mask(mask: Image) -> None:
        received.add(stamp_of(mask))
        recorder.add(topic, mask, wait=True)

    def on_status(status: FrameStatus) -> None:
        if not promised:
            recorder.add("/status", status, wait=True)
        if not status.refused:
            promised.add(stamp_of(status))

    def catch_up() -> None:
        """A small status can overtake the large mask that was sent before it."""
        tool.spin_until(lambda: promised <= received, 10)

    def next_frame(raw: bytes) -> None:
        if playback.lockstep:
            catch_up()
        after_frame(raw)
        bar.update()

    subscriptions = [tool.node.create_subscription(Image, topic, on_mask, matching_qos(tool, topic))]
    if player.node:
        on_labels = partial(recorder.add, "/labels", wait=True)
        subscriptions.append(tool.node.create_subscription(Labels, f"{player.node}/labels", on_labels, latched()))
        player.on_status = on_status
    try:
        with tqdm(total=player.frames, unit="frame", disable=None, leave=False) as bar:
            player.play(next_frame, others_listen=False)
        catch_up()
        if not player.node and not playback.lockstep:
            tool.spin(2)  # another node does not say when it is done
    finally:
        for subscription in subscriptions:
            tool.node.destroy_subscription(subscription)
        player.close()
        recorder.close()
    if recorder.failure:
        raise DataError(recorder.failure)
    return topic
