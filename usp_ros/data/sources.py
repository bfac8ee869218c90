"""Opening whatever a user names as data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from usp_ros.data.bag_reader import Bag, is_bag
from usp_ros.data.drive import Dataset
from usp_ros.data.layouts import open_folder
from usp_ros.data.video import open_video
from usp_ros.errors import DataError


@contextmanager
def open_dataset(
    path: Path,
    split: str | None = None,
    topic: str | None = None,
    label_topic: str | None = None,
    label_ids: bool = False,
    bit_depth: int = 16,
    lenient: bool = False,
) -> Iterator[Dataset]:
    """If `lenient`, a bag's bad frames are left out, and no error."""
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if is_bag(path):
        with Bag(path, label_topic, label_ids, bit_depth) as bag:
            yield bag.dataset(topic, lenient)
    else:
        yield open_folder(path, split, label_ids, bit_depth) if path.is_dir() else open_video(path)
