"""Video files, in and out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import cv2
import numpy as np

from usp_ros.data.drive import Dataset, Drive, Frame
from usp_ros.errors import DataError
from usp_ros.files import staged


def open_video(path: Path) -> Dataset:
    capture = cv2.VideoCapture(str(path))
    count, fps, readable = int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), capture.get(cv2.CAP_PROP_FPS), capture.grab()
    capture.release()
    if not readable or not fps > 0:
        raise DataError(f"{path} is neither a bag nor a video that OpenCV can read")

    def frames() -> Iterator[Frame]:
        capture, index = cv2.VideoCapture(str(path)), 0
        try:
            while (result := capture.read())[0]:
                yield Frame(f"{path} frame {index}", cv2.cvtColor(result[1], cv2.COLOR_BGR2RGB), None, stamp(index))
                index += 1
        finally:
            capture.release()
        # Many containers only estimate their count from the duration, so allow them a second.
        if index < count - fps:
            raise DataError(f"{path} is damaged: it ends after {index} of {count} frames")

    def stamp(index: int) -> int:
        return round((1 + index / fps) * 1e9)

    return Dataset("video", "", [Drive(path.stem, max(count, 1), frames, labelled=False)], real_stamps=True)


@contextmanager
def video_writer(path: Path, fps: float, *, replace: bool = False) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an RGB picture. All take the size of the first."""
    if path.suffix.lower() not in (".mp4", ".avi", ".mkv", ".mov"):
        raise DataError(f"{path}: a video's name ends in .mp4, .avi, .mkv or .mov")
    with staged(path, replace=replace) as draft, ExitStack() as stack:
        writer, size = cv2.VideoWriter(), (0, 0)
        stack.callback(writer.release)

        def append(picture: np.ndarray) -> None:
            nonlocal size
            if not writer.isOpened():
                size = (picture.shape[1] // 2 * 2, picture.shape[0] // 2 * 2)
                if not writer.open(str(draft), cv2.VideoWriter.fourcc(*"mp4v"), round(fps, 2), size):
                    raise DataError(f"OpenCV cannot write the video {path}")
            writer.write(cv2.cvtColor(cv2.resize(picture, size), cv2.COLOR_RGB2BGR))

        yield append
