"""Scoring a method on a dataset: each frame is scored before it is learned from."""

import base64
import hashlib
import json
import logging
import time
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import cv2
from tqdm import tqdm

from usp_ros.adapt import state
from usp_ros.adapt.adapter import Adapter
from usp_ros.adapt.events import Kind
from usp_ros.adapt.prediction import Prediction
from usp_ros.bench.experiment import Protocol
from usp_ros.bench.metrics import Confusion, mean_miou, percentiles
from usp_ros.bench.published import published
from usp_ros.bench.results import VERSION, Result, read_result
from usp_ros.data.classes import Matching, match
from usp_ros.data.drive import Dataset, Drive, Frame
from usp_ros.data.images import encode_file
from usp_ros.errors import DataError
from usp_ros.files import write_json
from usp_ros.model.device import hardware
from usp_ros.model.network import Network
from usp_ros.palette import palette
from usp_ros.render import Painter
from usp_ros.settings import Settings

_log = logging.getLogger(__name__)
_WINDOW = 20  # frames behind each point of the timeline
_STRIP_WIDTH = 320
_SCORED_CODE = [Path(__file__).parents[1] / folder for folder in ("adapt", "bench", "data", "model")]


def check_data(dataset: Dataset) -> None:
    for drive in tqdm(dataset.drives, "checking files", disable=None, leave=False):
        if not drive.labelled:
            raise DataError(
                f"'{drive.condition}' has no labels to score against. They belong in gt/ (ACDC), gtFine/ (Cityscapes) "
                "or labels/ (a folder); for a bag, name --label-topic. `usp process` needs none."
            )
        drive.verify()


def evaluate(
    network: Network, settings: Settings, dataset: Dataset, protocol: Protocol, name: str, path: Path | None = None
) -> Result:
    """With a `path`, the result goes there, and a run that was killed goes on after its last finished condition."""
    matching = match(network.checkpoint.labels, dataset.classes, network.checkpoint.reduces_labels)
    identity = {
        "classes": [network.checkpoint.labels, dataset.classes, network.checkpoint.reduces_labels],
        "settings": asdict(settings),
        "weights": network.checkpoint.digest,
        "precision": network.precision,
        "engine": network.engine,
        "protocol": asdict(protocol),
        "data": {
            "kind": dataset.kind,
            "split": dataset.split,
            "drives": [(drive.condition, drive.count, drive.fingerprint) for drive in dataset.drives],
        },
    }
    identity, code = json.loads(json.dumps(identity)), _code_digest()
    finished = read_result(path) if path and path.exists() else {}
    if finished.get("run") == identity and finished.get("code") == code:
        _log.info("%s is finished already; remove it to run again", path)
        return finished

    adapter = Adapter(network, settings)
    progress = path.with_name(f"{path.name}.progress") if path else None
    rows = _resume(adapter, progress, identity, code) if progress and progress.exists() else []
    plan = [(number + 1, drive) for number in range(protocol.rounds) for drive in dataset.drives]
    done = sum(drive.count for _, drive in plan[: len(rows)])
    with tqdm(desc=name, total=protocol.rounds * dataset.count, initial=done, unit="frame", disable=None) as bar:
        for number, drive in plan[len(rows) :]:
            if protocol.reset_between and rows:
                adapter.reset()
            row = _score_drive(adapter, drive, matching, bar, with_strip=number in (1, protocol.rounds))
            rows.append({"round": number, "condition": drive.condition} | row)
            if progress and len(rows) < len(plan):
                captured = state.capture(adapter)
                captured.values["evaluation"] = {"run": identity, "code": code, "rows": rows}
                state.write(captured, network.checkpoint, progress)

    figures = published(settings, dataset, protocol.rounds, protocol.reset_between)
    result = {
        "format_version": VERSION,
        "name": name,
        "method": settings.method,
        "preset": settings.preset,
        "mean_miou": mean_miou(rows),
        "hardware": hardware(network.device),
        "run": identity,
        "code": code,
        "results": [row | {"published_miou": figure} for row, figure in zip(rows, figures, strict=True)],
    }
    if path and progress:
        write_json(path, result)
        progress.unlink(missing_ok=True)
    return result


@cache
def _code_digest() -> str:
    """Not the version: whoever edits a method and runs the command again must get the new scores."""
    files = sorted(file for folder in _SCORED_CODE for file in folder.rglob("*.py") if file.is_file())
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _resume(adapter: Adapter, progress: Path, identity: dict[str, Any], code: str) -> list[dict[str, Any]]:
    saved = state.read(progress, adapter.network.checkpoint)
    if saved.values["evaluation"].get("code") != code:
        _log.info("the code has changed since %s was written; starting from the first condition", progress)
        return []
    if saved.values["evaluation"]["run"] != identity:
        raise DataError(f"{progress} is an unfinished run with other data or settings; remove it, or finish that run")
    state.restore(adapter, saved)
    rows = saved.values["evaluation"]["rows"]
    _log.info("resuming after %s in round %d", rows[-1]["condition"], rows[-1]["round"])
    return rows


def _score_drive(adapter: Adapter, drive: Drive, matching: Matching, bar: tqdm, with_strip: bool) -> dict[str, Any]:
    total, before = Confusion(matching), adapter.counts.copy()
    window, timeline, strip = Confusion(matching), [], None
    predict_seconds, frame_seconds, learned = [], [], 0
    for index, frame in enumerate(drive.frames()):
        started = time.perf_counter()
        (prediction,) = adapter.predict({"camera": frame.image})
        predict_seconds.append(time.perf_counter() - started)
        learned += adapter.follow_up(prediction).sample is not None
        frame_seconds.append(time.perf_counter() - started)
        if frame.label is not None:
            window.add(prediction.mask, frame.label, frame.name)
            if with_strip and strip is None and index >= drive.count * 2 // 3:
                strip = _strip(adapter, frame, prediction, matching)
        if window.frames and (window.frames == _WINDOW or index == drive.count - 1):
            timeline.append((index + 1, window.scores()["miou"]))
            total.merge(window)
            window = Confusion(matching)
        bar.update()
    total.merge(window)
    if unlabelled := len(frame_seconds) - total.frames:
        _log.info("%s: %d frames have no label, and were run but not scored", drive.condition, unlabelled)
    return total.scores() | {
        "unlabelled": unlabelled,
        "learned": learned,
        "events": {kind: count for kind, count in (adapter.counts - before).items() if kind != Kind.LOAD.value},
        "predict": percentiles(predict_seconds),
        "whole_frame": percentiles(frame_seconds),
        "timeline": timeline,
        "strip": strip,
    }


def _strip(adapter: Adapter, frame: Frame, prediction: Prediction, matching: Matching) -> dict[str, str]:
    """Small JPEG pictures of one frame, in base64."""
    labels = adapter.network.checkpoint.labels
    (frozen,) = adapter.predict({"camera": frame.image}, source_only=True)
    painted = Painter(labels, adapter.network.device).paint(prediction, ["entropy_color", "prompt"])
    pictures = {
        "frame": frame.image,
        "label": palette(matching.classes)[matching.of_label[frame.label]],
        "frozen mask": palette(labels)[frozen.mask],
        "adapted mask": palette(labels)[prediction.mask],
        "entropy": painted["entropy_color"],
        "prompt": painted["prompt"],
    }
    size = (_STRIP_WIDTH, max(1, _STRIP_WIDTH * frame.image.shape[0] // frame.image.shape[1]))
    small = {name: cv2.resize(picture, size, interpolation=cv2.INTER_AREA) for name, picture in pictures.items()}
    return {name: base64.b64encode(encode_file(picture, ".jpg").data).decode() for name, picture in small.items()}
