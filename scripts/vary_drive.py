"""Write a labelled drive again, in ACDC's layout, as other cameras and other light would have shown it."""

import argparse
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from usp_ros.data.images import decode_file, encode_file
from usp_ros.data.sources import open_dataset

Change = Callable[[np.ndarray, np.random.Generator], np.ndarray]

# Of the RGB values, in 0..255.
LIGHTS: dict[str, Change] = {
    "dark": lambda image, rng: rng.normal(0.3 * image, 3),
    "glare": lambda image, _: 1.7 * image + 25,
    "sodium": lambda image, _: image * (1, 0.75, 0.35),
    "defocus": lambda image, _: cv2.GaussianBlur(image, (0, 0), image.shape[1] / 240),
    "grain": lambda image, rng: rng.normal(image, 10),
    "jpeg": lambda image, _: decode_file(
        cv2.imencode(".jpg", image[..., ::-1].astype(np.uint8), (cv2.IMWRITE_JPEG_QUALITY, 12))[1]
    ),
}
# The part of the frame that is kept: top, bottom, left and right, as shares.
VIEWS = {"no_road": (0, 0.55, 0, 1), "no_sky": (0.45, 1, 0, 1), "side": (0, 1, 0, 0.4)}


def write(out: Path, condition: str, number: int, image: np.ndarray, label: np.ndarray) -> None:
    files = {
        ("rgb_anon", "rgb_anon"): encode_file(image.round().clip(0, 255).astype(np.uint8), ".png"),
        ("gt", "gt_labelTrainIds"): cv2.imencode(".png", label)[1],
    }
    for (tree, suffix), content in files.items():
        folder = out / tree / condition / "train" / "drive"
        folder.mkdir(parents=True, exist_ok=True)
        content.tofile(folder / f"{number:06}_{suffix}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of labelled frames.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--every", type=int, default=1, help="Keep one frame in this many.")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    with open_dataset(options.data) as dataset:
        labelled = ((frame.image, frame.label) for frame in dataset.drives[0].frames() if frame.label is not None)
        for number, (image, label) in enumerate(islice(labelled, 0, None, options.every)):
            for condition, change in LIGHTS.items():
                write(options.out, condition, number, change(image.astype(np.float32), rng), label)
            for condition, edges in VIEWS.items():
                top, bottom, left, right = (np.repeat(label.shape, 2) * edges).round().astype(int)
                write(options.out, condition, number, image[top:bottom, left:right], label[top:bottom, left:right])


if __name__ == "__main__":
    main()
