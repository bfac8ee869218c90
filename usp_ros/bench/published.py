"""The mIoU that Wang et al. (Remote Sensing 16(7):1239, 2024) report, and when a run may stand beside it."""

from dataclasses import replace
from typing import Any

from usp_ros.data.drive import Dataset
from usp_ros.settings import DEFAULT_MODEL, Settings

_ACDC = ("fog", "night", "rain", "snow")
_PAPER = {"model": DEFAULT_MODEL, "size": "960x540", "preset": "paper"}
_ONE_VIEW = {"scales": (1.0,)}

# Each condition alone, in the order above: Tables 2, 6, 7 and 8.
_ALONE: list[tuple[dict[str, Any], list[float]]] = [
    ({"method": "source"}, [69.1, 40.3, 59.7, 57.8]),
    ({"method": "tent"}, [69.0, 40.3, 59.9, 57.7]),
    ({"method": "cotta"}, [70.9, 41.2, 62.6, 59.8]),
    ({"method": "dept"}, [71.0, 40.9, 61.3, 59.5]),
    ({"method": "vdp"}, [70.9, 41.2, 62.3, 59.7]),
    ({"method": "svdp"}, [72.5, 45.3, 65.7, 62.2]),
    ({}, [73.2, 44.9, 66.4, 63.2]),
    ({"prompt": "none"}, [69.4]),
    ({"prompt_pace": 0, "prompt_keep": 1}, [72.4]),
    ({"prompt_keep": 1}, [72.9]),
    ({"prompt_pace": 0}, [73.0]),
    ({"prompt": "S"}, [73.9]),
    ({"prompt": "L"}, [73.2]),
    ({"prompt": "H"}, [73.8]),
    ({"jitter": "none"}, [70.9, 41.2, 62.6, 59.8]),
    (_ONE_VIEW | {"jitter": "hue"}, [71.4, 41.9, 63.0, 61.1]),
    (_ONE_VIEW | {"jitter": "brightness"}, [71.2, 42.3, 62.8, 60.3]),
    (_ONE_VIEW | {"jitter": "saturation"}, [71.5, 42.1, 63.1, 61.5]),
    (_ONE_VIEW | {"jitter": "contrast"}, [71.8, 42.0, 62.9, 60.7]),
]
# Three continual rounds: Table 3.
_CONTINUAL = {
    "source": [69.1, 40.3, 59.7, 57.8] * 3,
    "tent": [69.0, 40.2, 60.1, 57.3, 68.3, 39.0, 60.1, 56.3, 67.5, 37.8, 59.6, 55.0],
    "cotta": [70.9, 41.2, 62.4, 59.7, 70.9, 41.1, 62.6, 59.7, 70.9, 41.0, 62.7, 59.7],
    "dept": [71.0, 40.8, 58.2, 56.8, 68.2, 40.0, 55.4, 53.7, 66.4, 38.0, 47.3, 47.2],
    "vdp": [70.5, 41.1, 62.1, 59.5, 70.4, 41.1, 62.2, 59.4, 70.4, 41.0, 62.2, 59.4],
    "svdp": [72.5, 45.9, 67.0, 64.1, 72.2, 44.8, 67.3, 64.1, 72.0, 44.5, 67.6, 64.2],
    "usp": [74.2, 44.6, 67.4, 64.5, 74.1, 44.6, 67.3, 64.2, 74.1, 44.6, 67.0, 63.8],
}
# Foggy Cityscapes' train split: Tables 1 and 5.
# The paper names no variant of Rainy Cityscapes, so that score is not comparable.
_FOGGY = {"source": 69.2, "tent": 69.3, "cotta": 72.1, "dept": 71.9, "vdp": 71.8, "svdp": 74.5, "usp": 76.2}


def published(settings: Settings, dataset: Dataset, rounds: int, reset_between: bool) -> list[float | None]:
    """The paper's figure for each round and condition of the run, where data, model and settings are the paper's."""
    plan = [
        (drive.condition, drive.count * (drive.labelled == drive.count))
        for _ in range(rounds)
        for drive in dataset.drives
    ]
    settings = replace(settings, device="auto", precision="auto", engine="auto", seed=0)
    plain = settings == Settings(**_PAPER | {"method": settings.method})
    whole = [(condition, 400) for condition in _ACDC]
    figures: dict[tuple[str, int], float] = {}
    if (dataset.kind, dataset.split) == ("acdc", "train"):
        if not reset_between and plain and plan == whole * 3:
            return list(_CONTINUAL[settings.method])
        for changes, scores in _ALONE:
            if settings == Settings(**_PAPER | changes):
                figures = dict(zip(whole, scores, strict=False))
    elif (dataset.kind, dataset.split) == ("cityscapes", "train") and plain:
        figures = {("foggy", 2975): _FOGGY[settings.method]}
    alone = reset_between or len(plan) == 1 or settings.method == "source"
    return [figures.get(entry) if alone else None for entry in plan]
