"""Outputs that appear whole or not at all."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from usp_ros.errors import DataError


@contextmanager
def staged(path: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield a place to write a file or folder, and move that to `path` if the block succeeds."""
    if path.exists() and (not replace or path.is_dir()):
        raise DataError(f"{path} exists already; remove it or choose another name")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.partial-", dir=path.parent) as folder:
        draft = Path(folder) / path.name
        yield draft
        if draft.is_file():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)


def file_stem(name: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", name).strip("-.") or "unnamed"


def write_json(path: Path, content: Any) -> None:
    with staged(path, replace=True) as draft:
        draft.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")
