"""The run-length mask that Autoware's segmentation_pointcloud_fusion reads."""

from collections.abc import Sequence

import numpy as np

from usp_ros.class_map import plain_name

# Autoware's classes in the order of their ids, each with the other names that mean it. Any other class is unknown.
_CLASSES = (
    *("unknown", "building", "wall fence", "obstacle pole", "trafficlight", "trafficsign", "person rider"),
    *("vehicle car truck bus train", "bike bicycle motorcycle", "road drivable", "sidewalk", "roadpaint"),
    *("curbstone", "crosswalk", "vegetation terrain", "sky"),
)
_RUN = np.dtype([("id", "u1"), ("length", "<i4")])


def autoware_ids(labels: Sequence[str]) -> np.ndarray:
    """For each of our ids. Autoware removes points by id, and Cityscapes' person would be its road paint."""
    known, ids = {name: index for index, names in enumerate(_CLASSES) for name in names.split()}, np.zeros(256, "u1")
    ids[: len(labels)] = [known.get(plain_name(name), 0) for name in labels]
    return ids


def run_lengths(mask: np.ndarray, ids: np.ndarray) -> bytes:
    """Row after row, five bytes for each run: its id, and its length as a little-endian int32."""
    pixels = mask.ravel()
    starts = np.flatnonzero(np.concatenate([[True], pixels[1:] != pixels[:-1]]))
    runs = np.empty(len(starts), _RUN)
    runs["id"], runs["length"] = ids[pixels[starts]], np.diff(starts, append=len(pixels))
    return runs.tobytes()
