"""Python's logging into the ROS log."""

import logging
import time
from collections.abc import Hashable
from typing import Any

_QUIET_SECONDS = 5.0


class RosHandler(logging.Handler):
    """Records that carry the same `kind` are logged at a limited rate."""

    def __init__(self, logger: Any) -> None:
        super().__init__()
        self._logger = logger
        self._last: dict[Hashable, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if kind := getattr(record, "kind", None):
            now = time.monotonic()
            self._last = {key: then for key, then in self._last.items() if now - then < _QUIET_SECONDS}
            if kind in self._last or len(self._last) > 20:
                return
            self._last[kind] = now
        # rclpy ties a severity to each line that logs, so these cannot be one call.
        if record.levelno >= logging.ERROR:
            self._logger.error(self.format(record))
        elif record.levelno >= logging.WARNING:
            self._logger.warning(self.format(record))
        else:
            self._logger.info(self.format(record))


def log_to_ros(logger: Any) -> None:
    root = logging.getLogger("usp_ros")
    root.handlers, root.propagate = [RosHandler(logger)], False
    root.setLevel(logging.INFO)
