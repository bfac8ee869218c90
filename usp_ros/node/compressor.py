"""Painting and compressing pictures on a thread of its own, so that no mask waits for a viewer."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from usp_ros.adapt.prediction import Prediction
from usp_ros.node.messages import compressed_message
from usp_ros.render import Painter

_log = logging.getLogger(__name__)
_WAITING = 2  # frames for each camera; older ones are dropped


class Compressor:
    def __init__(self, painter: Painter, cameras: int, publish: Callable[[str, str, Any], None]) -> None:
        self._painter, self._publish = painter, publish
        self._jobs: deque[tuple[Any, Prediction, Sequence[str]]] = deque(maxlen=_WAITING * cameras)
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="compressor", daemon=True)
        self._thread.start()

    def add(self, header: Any, prediction: Prediction, names: Sequence[str]) -> None:
        with self._changed:
            self._jobs.append((header, prediction, names))
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if self._closed:
                    return
                header, prediction, names = self._jobs.popleft()
            try:
                for name, picture in self._painter.paint(prediction, names).items():
                    self._publish(prediction.camera, f"{name}/compressed", compressed_message(header, picture))
            except Exception as error:  # such as too little memory; the next frame may do
                _log.warning("a compressed picture was left out: %s", error, extra={"kind": "picture"})
