"""Reading bags: rosbag2 in MCAP or sqlite3, split or compressed, and ROS 1."""

import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.interfaces import Connection
from rosbags.typesys import Stores, get_typestore

from usp_ros.data.bag_writer import CONDITION_TOPIC, INFO_TOPIC, LABEL_TOPIC, TYPES, stamp_of
from usp_ros.data.decode import decode, decode_mask
from usp_ros.data.drive import TRAIN_IDS, Dataset, Drive, Frame, fingerprint
from usp_ros.errors import DataError, FrameError

IMAGE_TYPES = ("sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage")


class Bag:
    def __init__(self, path: Path, label_topic: str | None = None, label_ids: bool = False) -> None:
        self.path = path.parent if path.name == "metadata.yaml" else path
        self._label_topic, self._label_ids = label_topic or LABEL_TOPIC, label_ids
        if not self.path.exists():
            raise DataError(f"{path} does not exist")
        with self._reading():
            # Humble's sqlite3 files carry no type definitions.
            self._reader = AnyReader([self.path], default_typestore=TYPES)
            self._reader.open()
        if label_topic:
            self.image_topic(label_topic)

    def __enter__(self) -> "Bag":
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()

    @property
    def connections(self) -> list[Connection]:
        return self._reader.connections

    @cached_property
    def ros2_types(self) -> Any:
        """The definitions of the bytes that `records` gives."""
        if self._reader.is2:
            return self._reader.typestore
        types = get_typestore(Stores.ROS2_HUMBLE)
        types.register({name: t for name, t in self._reader.typestore.fielddefs.items() if name not in types.fielddefs})
        return types

    def deserialize(self, raw: bytes, kind: str) -> Any:
        with self._reading():
            return self.ros2_types.deserialize_cdr(raw, kind)

    @property
    def seconds(self) -> float:
        return self._reader.duration / 1e9

    @cached_property
    def info(self) -> dict[str, Any]:
        """What `usp bag` noted of the source. A bag without that was recorded, so its stamps are real."""
        notes = [json.loads(message.data) for _, message in self.messages(INFO_TOPIC)]
        return notes[0] if notes else {"kind": "bag", "split": "", "real_stamps": True}

    def count(self, topic: str) -> int:
        return sum(connection.msgcount for connection in self.connections if connection.topic == topic)

    def image_topic(self, wanted: str | None) -> str:
        """The topic named, or else the bag's only camera."""
        topics = sorted({c.topic for c in self.connections if c.msgtype in IMAGE_TYPES and c.msgcount})
        cameras = [topic for topic in topics if topic != self._label_topic]
        if wanted is None and len(cameras) == 1:
            return cameras[0]
        if matches := [topic for topic in topics if wanted and topic.lstrip("/") == wanted.lstrip("/")]:
            return matches[0]
        if not topics:
            raise DataError(f"{self.path} has no Image or CompressedImage messages")
        problem = f"no images on {wanted}" if wanted else "no single camera; choose one with --topic"
        raise DataError(f"{self.path} has {problem}. Its image topics are: {', '.join(topics)}")

    def records(self) -> Iterator[tuple[Connection, int, bytes]]:
        """Every message in time order, serialised for ROS 2."""
        with self._reading():
            for connection, time, raw in self._reader.messages():
                cdr = raw if self._reader.is2 else self.ros2_types.ros1_to_cdr(raw, connection.msgtype)
                yield connection, time, bytes(cdr)

    def messages(self, topic: str, start: int | None = None, stop: int | None = None) -> Iterator[tuple[int, Any]]:
        if connections := [connection for connection in self.connections if connection.topic == topic]:
            with self._reading():
                for connection, time, raw in self._reader.messages(connections, start, stop):
                    yield time, self._reader.deserialize(raw, connection.msgtype)

    @cached_property
    def label_times(self) -> dict[int, int]:
        """Each label's stamp, and where in the bag it lies."""
        times: dict[int, int] = {}
        for time, message in self.messages(self._label_topic):
            if stamp_of(message) in times:
                raise DataError(f"{self.path} has two labels with the stamp {stamp_of(message) / 1e9:.9f}")
            times[stamp_of(message)] = time
        return times

    def label(self, stamp: int) -> np.ndarray | None:
        if (time := self.label_times.get(stamp)) is None:
            return None
        message = next(m for _, m in self.messages(self._label_topic, time, time + 1) if stamp_of(m) == stamp)
        with self.naming(self._label_topic, stamp):
            return TRAIN_IDS[decode_mask(message)] if self._label_ids else decode_mask(message)

    @cached_property
    def conditions(self) -> list[tuple[int, str]]:
        """When each condition starts. The first reaches back to the start of the bag."""
        marks = [(time, message.data) for time, message in self.messages(CONDITION_TOPIC)]
        return [(0, marks[0][1]), *marks[1:]] if marks else [(0, self.path.resolve().stem)]

    def condition_index(self, time: int) -> int:
        return bisect_right(self.conditions, time, key=lambda mark: mark[0]) - 1

    def dataset(self, topic: str | None) -> Dataset:
        camera = self.image_topic(topic)
        counts: Counter[int] = Counter()
        unmatched = set(self.label_times)
        for time, message in self.messages(camera):
            counts[self.condition_index(time)] += 1
            unmatched.discard(stamp_of(message))
        if unmatched:
            raise DataError(f"{self.path}: no frame on {camera} has the label's stamp {min(unmatched) / 1e9:.9f}")
        stops = [*(time for time, _ in self.conditions[1:]), None]
        mark = fingerprint([self.path, *sorted(self.path.glob("*"))], camera, self._label_topic, self._label_ids)
        labelled = bool(self.label_times)
        drives = [
            Drive(name, counts[index], partial(self._frames, camera, start, stops[index]), labelled, fingerprint=mark)
            for index, (start, name) in enumerate(self.conditions)
            if counts[index]
        ]
        return Dataset(self.info["kind"], self.info["split"], drives, self.info["real_stamps"])

    @contextmanager
    def naming(self, topic: str, stamp: int) -> Iterator[None]:
        try:
            yield
        except FrameError as error:
            raise DataError(f"{self.path} {topic} at {stamp / 1e9:.9f}: {error}") from error

    def _frames(self, topic: str, start: int, stop: int | None) -> Iterator[Frame]:
        for _, message in self.messages(topic, start, stop):
            stamp = stamp_of(message)
            with self.naming(topic, stamp):
                image = decode(message)
            yield Frame(f"{self.path} at {stamp / 1e9:.9f}", image, self.label(stamp), stamp)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a damaged bag fails in rosbags, SQLite, zstd or struct
            raise DataError(f"cannot read the bag {self.path}: {error}") from error
