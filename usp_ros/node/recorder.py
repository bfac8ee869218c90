"""Recording live messages to a bag, on a thread of its own so that a slow disk never holds up a mask."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rclpy.serialization import serialize_message

from usp_ros.data.bag_writer import open_writer
from usp_ros.data.storage import Topic
from usp_ros.errors import DataError

_log = logging.getLogger(__name__)


def type_name(kind: type) -> str:
    return f"{kind.__module__.partition('.')[0]}/msg/{kind.__name__}"


class Recorder:
    def __init__(self, path: Path, storage: str = "mcap", clock: Callable[[], int] = time.time_ns) -> None:
        self.path, self._clock = path, clock
        self.dropped = 0
        self.failure = ""
        self._queue: queue.Queue[tuple[str, int, Any] | None] = queue.Queue(64)
        self._thread = threading.Thread(target=self._write, args=(storage,), name="recorder", daemon=True)
        self._thread.start()

    def add(self, topic: str, message: Any, *, wait: bool = False) -> None:
        try:
            self._queue.put((topic, self._clock(), message), block=wait)
        except queue.Full:
            self.dropped += 1
            _log.warning("the disk is too slow to record everything", extra={"kind": "recorder"})

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _write(self, storage: str) -> None:
        entries = iter(self._queue.get, None)
        try:
            with open_writer(self.path, storage) as bag:
                for topic, moment, message in entries:
                    bag.write_raw(Topic(topic, type_name(type(message))), moment, serialize_message(message))
        except (OSError, DataError) as error:
            self.failure = f"recording to {self.path} stopped: {error}"
            _log.error("%s", self.failure)
            for _ in entries:
                self.dropped += 1
