"""The files of a bag, as topics and their messages' bytes. metadata.yaml, which may be wrong or lost, is not asked."""

import io
import logging
import mmap
import os
import shutil
import sqlite3
import struct
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lz4.frame
import numpy as np
import zstandard
from mcap.data_stream import ReadDataStream
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.records import Channel, Schema
from rosbags import rosbag1

from usp_ros.errors import DataError

_log = logging.getLogger(__name__)
_MCAP_MAGIC, _ZSTD_MAGIC = b"\x89MCAP0\r\n", b"\x28\xb5\x2f\xfd"
_RECORD, _CHUNK, _MESSAGE = struct.Struct("<BQ"), struct.Struct("<QQQII"), struct.Struct("<HIQQ")
END_OF_TIME = 2**63 - 1


@dataclass(frozen=True)
class Topic:
    name: str
    kind: str  # such as sensor_msgs/msg/Image
    encoding: str = field(default="cdr", compare=False)  # or ros1, json and so on
    definition: str = field(default="", compare=False, repr=False)
    digest: str = field(default="", compare=False, repr=False)
    qos: str = field(default="", compare=False, repr=False)  # as rosbag2's YAML
    latching: bool = field(default=False, compare=False)  # ROS 1's


Record = tuple[Topic, int, bytes]


class Storage(ABC):
    counts: Counter[Topic]

    @abstractmethod
    def records(self, names: Collection[str], start: int, stop: int) -> Iterator[Record]:
        """The messages of these topics from `start` until before `stop`, in time order."""


def open_storage(path: Path, stack: ExitStack) -> Storage:
    if path.suffix == ".zstd":
        packed, path = path, _scratch(stack) / path.stem
        with packed.open("rb") as source, path.open("wb") as target:
            zstandard.ZstdDecompressor().copy_stream(source, target)
    if path.suffix == ".db3":
        return _Sqlite(path, stack)
    if path.suffix != ".mcap":
        return _Ros1(path, stack)
    file = stack.enter_context(path.open("rb"))
    with suppress(Exception):  # a file without its end fails in many ways
        return _Mcap(file)
    return _McapWithoutIndex(path, file, stack)


def unpacked(raw: bytes) -> bytes:
    """rosbag2 can compress each message. No serialised ROS 2 message starts as zstd does."""
    return zstandard.ZstdDecompressor().decompressobj().decompress(raw) if raw[:4] == _ZSTD_MAGIC else raw


class _Listed(Storage):
    """Keeps each message's time, topic and place in memory."""

    def _keep(self, topics: dict[int, Topic], rows: Sequence[tuple[int, ...]]) -> None:
        known = [row for row in rows if row[1] in topics]
        table = np.array(known, np.int64).reshape(len(known), -1) if known else np.zeros((0, 3), np.int64)
        self._topics, self._rows = topics, table[np.argsort(table[:, 0], kind="stable")]
        self._times = self._rows[:, 0].copy()
        self.counts = Counter(topics[row[1]] for row in known)

    def records(self, names: Collection[str], start: int, stop: int) -> Iterator[Record]:
        rows = self._rows[slice(*np.searchsorted(self._times, (start, stop)))]
        wanted = [number for number, topic in self._topics.items() if topic.name in names]
        for row in rows[np.isin(rows[:, 1], wanted)]:
            time, number, *place = row.tolist()
            yield self._topics[number], time, self._read(*place)

    @abstractmethod
    def _read(self, *place: int) -> bytes: ...


class _Sqlite(_Listed):
    def __init__(self, path: Path, stack: ExitStack) -> None:
        # A killed recorder's last messages are in a file beside it. SQLite merges the two, which is done on a copy.
        beside = [
            side for end in ("-wal", "-journal") if (side := Path(f"{path}{end}")).exists() and side.stat().st_size
        ]
        address, size = f"{path.resolve().as_uri()}?immutable=1", path.stat().st_size
        with path.open("rb") as file:
            torn = size % (int.from_bytes(file.read(18)[16:], "big") or 1)  # SQLite would fill that page with zeros
        if beside or torn:
            folder = _scratch(stack)
            for part in (path, *beside):
                shutil.copyfile(part, folder / part.name)
            os.truncate(folder / path.name, size - torn)
            address = (folder / path.name).as_uri()
        self._database = database = stack.enter_context(closing(sqlite3.connect(address, uri=True)))
        database.execute("PRAGMA writable_schema = ON")  # or a file that is shorter than it claims does not open
        tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        stored = "SELECT topic_type, encoded_message_definition FROM message_definitions"
        definitions, topics = dict(database.execute(stored)) if "message_definitions" in tables else {}, {}
        cursor = database.execute("SELECT * FROM topics")
        for values in cursor:
            row = dict(zip((column[0] for column in cursor.description), values, strict=True))
            digest, qos = (row.get(name) or "" for name in ("type_description_hash", "offered_qos_profiles"))
            topics[row["id"]] = Topic(
                row["name"], row["type"], row["serialization_format"], definitions.get(row["type"], ""), digest, qos
            )
        rows, whole = self._rows_left()
        self._keep(topics, rows)
        if torn or not whole:
            _log.warning("%s is cut off or damaged after %d messages; only those are read", path, len(rows))

    def _rows_left(self) -> tuple[list[tuple[int, ...]], bool]:
        """Those that can be read, and whether that is all."""
        rows: list[tuple[int, ...]] = []
        with suppress(sqlite3.DatabaseError):
            rows.extend(self._database.execute("SELECT timestamp, topic_id, id FROM messages ORDER BY id"))
            if not rows or self._read(rows[-1][2]) is not None:
                return rows, True
        # One at a time, as a cursor that meets the damage also loses the row before it. rosbag2 numbers them from 1.
        rows.clear()
        numbered = "SELECT timestamp, topic_id, id, data FROM messages WHERE id = ?"
        with suppress(sqlite3.DatabaseError):
            while row := self._database.execute(numbered, (len(rows) + 1,)).fetchone():
                rows.append(row[:3])
        return rows, False

    def _read(self, *place: int) -> bytes:
        return self._database.execute("SELECT data FROM messages WHERE id = ?", place).fetchone()[0]


class _Mcap(Storage):
    def __init__(self, file: Any) -> None:
        self._reader = SeekingReader(file)
        summary = self._reader.get_summary()
        if not (summary and summary.statistics and summary.chunk_indexes):
            raise DataError("it has no index")
        self._topics = {key: _mcap_topic(channel, summary.schemas) for key, channel in summary.channels.items()}
        self.counts = Counter()
        for key, count in summary.statistics.channel_message_counts.items():
            self.counts[self._topics[key]] += count
        if self.counts.total() != summary.statistics.message_count:
            raise DataError("its index is incomplete")

    def records(self, names: Collection[str], start: int, stop: int) -> Iterator[Record]:
        for _, channel, message in self._reader.iter_messages(list(names), starting_at=start, ending_before=stop):
            yield self._topics[channel.id], message.log_time, message.data


class _McapWithoutIndex(_Listed):
    """The library reads such a file only whole, into memory, and drops all of a chunk that lost its end."""

    def __init__(self, path: Path, file: Any, stack: ExitStack) -> None:
        self._file = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self._file[: len(_MCAP_MAGIC)] != _MCAP_MAGIC:
            raise DataError("it is not an MCAP file")
        self._opened: tuple[int, Any] = (0, self._file)
        schemas: dict[int, Schema] = {}
        topics, rows, used = {}, [], 0
        for outer, start, stop in _mcap_records(self._file, len(_MCAP_MAGIC)):
            chunk = start if outer == Opcode.CHUNK else 0
            content = self._content(chunk)
            for opcode, begin, end in _mcap_records(content, 0) if chunk else [(outer, start, stop)]:
                if end > len(content):
                    break
                if opcode == Opcode.MESSAGE:
                    channel, _, time, _ = _MESSAGE.unpack_from(content, begin)
                    rows.append((time, channel, chunk, begin + _MESSAGE.size, end))
                elif opcode == Opcode.SCHEMA:
                    schema = Schema.read(ReadDataStream(io.BytesIO(content[begin:end])))
                    schemas[schema.id] = schema
                elif opcode == Opcode.CHANNEL:
                    described = Channel.read(ReadDataStream(io.BytesIO(content[begin:end])))
                    topics[described.id] = _mcap_topic(described, schemas)
                used = min(stop, start + end if chunk else stop)
        self._keep(topics, rows)
        if self._file[-len(_MCAP_MAGIC) :] != _MCAP_MAGIC or len(self._file) == len(_MCAP_MAGIC):
            lost = max(0, len(self._file) - used)
            _log.warning("%s lost its end: %d messages are whole, and %d bytes are cut off", path, len(rows), lost)

    def _content(self, chunk: int) -> Any:
        """As much of the chunk that starts there as is left; for 0, the file."""
        if chunk and chunk != self._opened[0]:
            content: Any = b""
            with suppress(struct.error, zstandard.ZstdError, RuntimeError):
                name = chunk + _CHUNK.size
                data = name + _CHUNK.unpack_from(self._file, chunk)[4] + 8
                codec, (length,) = self._file[name : data - 8], struct.unpack_from("<Q", self._file, data - 8)
                codecs = {b"zstd": zstandard.ZstdDecompressor().decompressobj, b"lz4": lz4.frame.LZ4FrameDecompressor}
                stored = memoryview(self._file)[data : data + length]
                content = codecs[codec]().decompress(stored) if codec else stored
            self._opened = (chunk, content)
        return self._opened[1] if chunk else self._file

    def _read(self, *place: int) -> bytes:
        return bytes(self._content(place[0])[place[1] : place[2]])


class _Ros1(Storage):
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self._reader = stack.enter_context(rosbag1.Reader(path))
        self._topics = {
            c.id: Topic(c.topic, c.msgtype, "ros1", c.msgdef.data, latching=bool(getattr(c.ext, "latching", 0)))
            for c in self._reader.connections
        }
        self.counts = Counter()
        for connection in self._reader.connections:
            self.counts[self._topics[connection.id]] += connection.msgcount

    def records(self, names: Collection[str], start: int, stop: int) -> Iterator[Record]:
        if connections := [connection for connection in self._reader.connections if connection.topic in names]:
            for connection, time, raw in self._reader.messages(connections, start, stop):
                yield self._topics[connection.id], time, raw


def _mcap_topic(channel: Channel, schemas: dict[int, Schema]) -> Topic:
    schema = schemas.get(channel.schema_id)
    kind, definition = (schema.name, schema.data.decode(errors="replace")) if schema else ("", "")
    kind = kind.replace("/", "/msg/") if kind.count("/") == 1 else kind
    digest, qos, latching = (
        channel.metadata.get(n, "") for n in ("topic_type_hash", "offered_qos_profiles", "latching")
    )
    return Topic(channel.topic, kind, channel.message_encoding, definition, digest, qos, latching == "1")


def _mcap_records(content: Any, at: int) -> Iterator[tuple[int, int, int]]:
    """Each record's kind, and where its body starts and should end. Zeros are space that was never written."""
    while at + _RECORD.size <= len(content) and content[at] not in (0, Opcode.DATA_END):
        opcode, length = _RECORD.unpack_from(content, at)
        at += _RECORD.size + length
        yield opcode, at - length, at


def _scratch(stack: ExitStack) -> Path:
    return Path(stack.enter_context(tempfile.TemporaryDirectory()))
