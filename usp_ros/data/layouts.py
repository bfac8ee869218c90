"""Datasets in the folder layouts in which they are downloaded, and plain folders of frames."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from usp_ros.data import images
from usp_ros.data.drive import TRAIN_IDS, Dataset, Drive, Frame, fingerprint
from usp_ros.errors import DataError

Pair = tuple[Path, Path | None]  # a frame and its label

_ACDC_ORDER = ["fog", "night", "rain", "snow"]
# Condition: the folder, and the suffix that its files have after the scene's name.
_CITYSCAPES = {
    "clear": ("leftImg8bit", "_leftImg8bit"),
    "foggy": ("leftImg8bit_foggy", "_leftImg8bit_foggy"),
    "rainy": ("leftImg8bit_rain", "_leftImg8bit_rain"),
}


def open_folder(root: Path, split: str | None, label_ids: bool) -> Dataset:
    if (root / "rgb_anon").is_dir():
        return _acdc(root, split)
    if any((root / folder).is_dir() for folder, _ in _CITYSCAPES.values()):
        return _cityscapes(root, split or "val")
    return Dataset("folder", "", [_drive(root.resolve().name, _plain_pairs(root), label_ids)])


def _acdc(root: Path, split: str | None) -> Dataset:
    """ACDC has condition/split and Dark Zurich split/condition."""
    frames = root / "rgb_anon"
    zurich = any((frames / name).is_dir() for name in ("train", "val", "test"))
    split = split or ("val" if zurich else "train")
    pairs = [(outer, inner) for outer in _listed(frames.iterdir()) for inner in _listed(outer.glob("*/"))]
    places = {
        (inner if zurich else outer).name: inner
        for outer, inner in pairs
        if (outer if zurich else inner).name == split and not inner.name.endswith("_ref")
    }
    if not places:
        found = sorted({(outer if zurich else inner).name for outer, inner in pairs})
        raise DataError(f"{frames} has no split '{split}'; it has: {', '.join(found) or 'nothing'}")
    drives = []
    for condition in [name for name in _ACDC_ORDER if name in places] + sorted(set(places) - set(_ACDC_ORDER)):
        files = _frames_below(places[condition])
        labels = root / "gt" / places[condition].relative_to(frames)
        stems = [
            labels / file.parent.relative_to(places[condition]) / f"{file.stem.removesuffix('_rgb_anon')}_gt"
            for file in files
        ]
        drives.append(_drive(condition, _with_labels(files, stems, labels.is_dir())))
    return Dataset("dark_zurich" if zurich else "acdc", split, drives)


def _cityscapes(root: Path, split: str) -> Dataset:
    drives = []
    labels = root / "gtFine" / split
    for condition, (folder, suffix) in _CITYSCAPES.items():
        if not (root / folder / split).is_dir():
            continue
        variants = defaultdict(list)
        for file in _frames_below(root / folder / split):
            variants[file.stem.partition(suffix)[0]].append(file)
        # Fog and rain come in several strengths for each scene; the lightest has the smallest numbers.
        files = [min(scene, key=lambda file: _numbers(file.stem.partition(suffix)[2])) for scene in variants.values()]
        stems = [labels / file.parent.name / f"{scene}_gtFine" for scene, file in zip(variants, files, strict=True)]
        drives.append(_drive(condition, _with_labels(files, stems, labels.is_dir())))
    if not drives:
        raise DataError(f"{root} has no Cityscapes images for the split '{split}'")
    return Dataset("cityscapes", split, drives)


def _plain_pairs(root: Path) -> list[Pair]:
    """Labels are labels/NAME.png, or NAME.png beside a NAME.jpg."""
    files = _images(((root / "images") if (root / "images").is_dir() else root).iterdir())
    if not files:
        raise DataError(
            f"{root} is no dataset: it has no images, no metadata.yaml (a bag), no rgb_anon/ (ACDC, Dark Zurich) "
            "and no leftImg8bit*/ (Cityscapes). Name the folder that holds one of these."
        )
    if (root / "labels").is_dir():
        labels = {file.stem: file for file in _images((root / "labels").iterdir())}
        return [(file, labels.get(file.stem, root / "labels" / f"{file.stem}.png")) for file in files]
    labels = {file.stem: file for file in files if file.suffix.lower() == ".png"}
    photos = [file for file in files if file.suffix.lower() != ".png"]
    stems = {photo.stem for photo in photos}
    if not stems & labels.keys():
        return [(file, None) for file in files]
    if orphans := sorted(labels.keys() - stems):
        raise DataError(f"{labels[orphans[0]]} is a label, like the other PNG files here, but has no frame")
    return [(photo, labels.get(photo.stem, photo.with_suffix(".png"))) for photo in photos]


def _with_labels(files: list[Path], stems: list[Path], labelled: bool) -> list[Pair]:
    def label(stem: Path) -> Path:
        train_ids, label_ids = Path(f"{stem}_labelTrainIds.png"), Path(f"{stem}_labelIds.png")
        return label_ids if label_ids.exists() and not train_ids.exists() else train_ids

    return [(file, label(stem) if labelled else None) for file, stem in zip(files, stems, strict=True)]


def _drive(condition: str, pairs: list[Pair], label_ids: bool = False) -> Drive:
    def frames() -> Iterator[Frame]:
        for file, label in pairs:
            ids = images.read_ids(label) if label else None
            if label and ids is not None and (label_ids or label.stem.endswith("labelIds")):
                ids = TRAIN_IDS[ids]
            yield Frame(str(file), images.read_image(file), ids)

    def verify() -> None:
        for file, label in pairs:
            size = images.verify(file)
            if label and not label.exists():
                raise DataError(f"{file} has no label: {label} is missing")
            # Sorted, because a photo may be stored on its side; reading checks the upright size.
            if label and sorted(label_size := images.verify(label)) != sorted(size):
                raise DataError("{} is {}x{}, but its frame is {}x{}".format(label, *label_size, *size))

    mark = fingerprint((file for pair in pairs for file in pair if file), label_ids)
    return Drive(condition, len(pairs), frames, pairs[0][1] is not None, verify, mark)


def _frames_below(folder: Path) -> list[Path]:
    files = _images(file for entry in _listed(folder.iterdir()) for file in (entry, *entry.glob("*")))
    if not files:
        raise DataError(f"{folder} has no images")
    return files


def _images(paths: Iterable[Path]) -> list[Path]:
    return _listed(path for path in paths if path.suffix.lower() in images.SUFFIXES)


def _listed(paths: Iterable[Path]) -> list[Path]:
    """In frame order (2 before 10, and 1.25 before 1.5), without the hidden files that desktops leave."""

    def order(path: Path) -> list[float | int | str]:
        parts = re.split(r"(\d+(?:\.\d+)?)", str(path.with_suffix("")))
        return [(float(part) if "." in part else int(part)) if index % 2 else part for index, part in enumerate(parts)]

    return sorted((path for path in paths if not path.name.startswith(".")), key=lambda path: (order(path), path))


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", text)]
