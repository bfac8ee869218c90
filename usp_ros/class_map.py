"""Merging and renaming a model's classes."""

import json
import re
from collections.abc import Sequence

from usp_ros.errors import SettingError

NONE = ("none",)
_REST = "*"
_SPELLINGS = {"motorbike": "motorcycle", "pedestrian": "person", "pavement": "sidewalk"}


def plain_name(name: str) -> str:
    """What two spellings of a class have in common."""
    letters = re.sub(r"[\W_]", "", name.casefold())
    return _SPELLINGS.get(letters, letters)


class ClassMap:
    """Each rule is `NAME=CLASS+CLASS`. Classes that no rule takes follow those, unless a rule takes `*`."""

    def __init__(self, original: Sequence[str], rules: Sequence[str] = NONE) -> None:
        self.original, self.rules = list(original), tuple(rules)
        self.names: list[str] = []
        self.rest: int | None = None
        known, taken = [plain_name(name) for name in original], {}
        for rule in rules if self else ():
            name, _, members = (part.strip() for part in rule.partition("="))
            if name in self.names:
                raise SettingError(f"class_map has two rules for '{name}'")
            for member in map(str.strip, members.split("+")):
                if member != _REST and plain_name(member) not in known:
                    raise SettingError(f"class_map names '{member}', but the model has: {', '.join(original)}")
                if (key := member if member == _REST else plain_name(member)) in taken:
                    raise SettingError(f"class_map takes '{member}' twice")
                taken[key] = len(self.names)
            self.names.append(name)
        self.rest, self.ids, named = taken.get(_REST), [], list(self.names)
        for name, key in zip(original, known, strict=True):
            if (merged := taken.get(key, self.rest)) is None:
                if name in named:
                    raise SettingError(f"class_map's '{name}' leaves out the model's class of that name; add it")
                merged = len(self.names)
                self.names.append(name)
            self.ids.append(merged)

    def __bool__(self) -> bool:
        return self.rules != NONE

    def to_json(self) -> str:
        return json.dumps({"original": self.original, "rules": self.rules})

    @classmethod
    def from_json(cls, text: str) -> "ClassMap":
        return cls(**json.loads(text))
