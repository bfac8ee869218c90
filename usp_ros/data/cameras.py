"""Which of a bag's image topics are cameras, and what to call them."""

import re
from collections.abc import Sequence

_TRANSPORT = re.compile("/(compressed|ffmpeg|foxglove)$")
_GENERIC = re.compile(r"image\w*|color|rgb|raw|rect")
_OUTPUTS = "mask|adapted_mask|mask_rle|confidence|entropy|entropy_color|overlay|adapted_overlay|prompt|image"


def base_topic(topic: str) -> str:
    return _TRANSPORT.sub("", topic)


def cameras_among(topics: Sequence[str]) -> list[str]:
    """Without a usp node's outputs, and with one transport of each camera: the first by name, so raw if it is there."""
    outputs = [base.removesuffix("/mask") for base in map(base_topic, topics) if re.search("/usp/[^/]+/mask$", base)]
    found: dict[str, str] = {}
    for topic in sorted(topics):
        prefix, _, last = (base := base_topic(topic)).rpartition("/")
        if not (prefix in outputs and re.fullmatch(_OUTPUTS, last)) and not base.endswith("/usp/legend"):
            found.setdefault(base, topic)
    return list(found.values())


def camera_names(topics: Sequence[str]) -> dict[str, str]:
    """Topics by a name that a node's `cameras` takes: `camera` for the only one, else what tells them apart."""
    if len(topics) == 1:
        return {"camera": topics[0]}
    paths = [base_topic(topic).strip("/").split("/") for topic in topics]
    own = [[word for word in path if not all(word in other for other in paths)] for path in paths]
    for words in ([[word for word in each if not _GENERIC.fullmatch(word)] for each in own], own):
        names = ["_".join(re.findall("[A-Za-z0-9]+", " ".join(each))) for each in words]
        names = [name if name[:1].isalpha() else f"camera{name}" for name in names]
        if len(set(names)) == len(names):
            return dict(zip(names, topics, strict=True))
    return {f"camera{number}": topic for number, topic in enumerate(topics)}
