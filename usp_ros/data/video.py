"""Video files, in and out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np

from usp_ros.data.drive import Dataset, Drive, Frame, fingerprint
from usp_ros.data.images import check_size
from usp_ros.errors import DataError
from usp_ros.files import staged


def open_video(path: Path) -> Dataset:
    with _opened(path) as stream:
        check_size(stream.width, stream.height)
        times = [packet.pts for packet in stream.container.demux(stream) if packet.size and not packet.is_discard]
        # A bare H.264 stream has no clock, so its frames get no stamps.
        timed = None not in times and not stream.container.format.flags & av.format.Flags.no_timestamps.value
        _check_whole(path, stream, sorted(times) if timed else [])
        rate = float(stream.average_rate or 10)

    def frames() -> Iterator[Frame]:
        with _opened(path) as stream:
            stream.thread_type, start = "AUTO", None
            for index, frame in enumerate(stream.container.decode(stream)):
                start = frame.pts if start is None else start
                stamp = round((1 + (frame.pts - start) * stream.time_base) * 10**9) if timed else None
                image = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield Frame(f"{path} frame {index}", np.ascontiguousarray(image), None, stamp)

    drive = Drive(path.stem, len(times), frames, labelled=0, fingerprint=fingerprint([path]))
    return Dataset("video", "", [drive], real_stamps=timed, rate=rate)


def _check_whole(path: Path, stream: Any, times: list[int]) -> None:
    """Against the picture's own stated length. The file's may be its sound's, and a count of frames an estimate."""
    stated = float((stream.duration or 0) * stream.time_base)
    with suppress(KeyError, ValueError):  # Matroska keeps it in a tag
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        stated = 3600 * hours + 60 * minutes + seconds - float((times or [0])[0] * stream.time_base)
    if len(times) > 1:
        lasted, longest = (
            float(ticks * stream.time_base) for ticks in (times[-1] - times[0], int(np.diff(times).max()))
        )
        if lasted + longest + 1 < stated and len(times) != stream.frames:
            raise DataError(f"{path} is damaged: it ends after {lasted:.1f} of {stated:.1f} seconds")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # A playlist could otherwise name addresses on the network.
        with av.open(str(path.resolve()), options={"protocol_whitelist": "file"}) as container:
            if not container.streams.video:
                raise DataError(f"{path} has no picture")
            yield container.streams.best("video")
    except av.FFmpegError as error:
        raise DataError(f"{path} is neither a bag nor a whole video: {error.strerror}") from error


@contextmanager
def video_writer(path: Path, fps: float, *, replace: bool = False) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an RGB picture. All take the size of the first."""
    if path.suffix.lower() not in (".mp4", ".avi", ".mkv", ".mov"):
        raise DataError(f"{path}: a video's name ends in .mp4, .avi, .mkv or .mov")
    try:
        with staged(path, replace=replace) as draft, av.open(str(draft.resolve()), "w") as container:
            # H.264 in 4:2:0 is what every browser plays.
            rate, options = Fraction(fps).limit_denominator(100), {"preset": "veryfast", "crf": "20"}
            stream: Any = container.add_stream("libx264", rate, options, pix_fmt="yuv420p")

            def append(picture: np.ndarray) -> None:
                if not stream.codec_context.is_open:
                    stream.width, stream.height = picture.shape[1] // 2 * 2, picture.shape[0] // 2 * 2
                fitted: Any = cv2.resize(picture, (stream.width, stream.height))
                container.mux(stream.encode(av.VideoFrame.from_ndarray(fitted, format="rgb24")))

            yield append
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise DataError(f"cannot write the video {path}: {error.strerror}") from error
