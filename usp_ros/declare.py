"""Settings declared once, as dataclass fields, and read from there by ROS, `--set` and the docs."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from usp_ros.errors import SettingError


@dataclass(frozen=True)
class Rule:
    default: Any
    description: str
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    pattern: tuple[str, str] | None = None  # a regular expression, and the same in words
    live: bool = False
    paper: Any = None  # the default under that preset, if it is another

    @property
    def allowed(self) -> str:
        if self.limits:
            return f"{self.limits[0]:g} to {self.limits[1]:g}"
        return self.pattern[1] if self.pattern else ", ".join(self.choices)

    def accept(self, name: str, value: Any) -> Any:
        """`value` in the setting's own type. Text is parsed, as from a command line or YAML's 1e-4."""
        try:
            value = _convert(value, self.default)
        except (TypeError, ValueError, OverflowError):
            kinds = {bool: "true or false", int: "a whole number", float: "a number", str: "text", tuple: "a list"}
            raise SettingError(f"{name} must be {kinds[type(self.default)]}, not {value!r}") from None
        if value == ():
            raise SettingError(f"{name} must not be empty")
        for item in value if isinstance(value, tuple) else (value,):
            if (
                (self.limits and not self.limits[0] <= item <= self.limits[1])
                or (self.choices and item not in self.choices)
                or (self.pattern and not re.fullmatch(self.pattern[0], item))
            ):
                raise SettingError(f"{name} cannot be {item!r}; it takes {self.allowed}")
        return value


def setting(default: Any, description: str, **options: Any) -> Any:
    return field(default=default, metadata={"rule": Rule(default, description, **options)})


def rules(group: type) -> dict[str, Rule]:
    return {declared.name: declared.metadata["rule"] for declared in fields(group)}


def accept_all(known: Mapping[str, Rule], values: Mapping[str, Any]) -> dict[str, Any]:
    refuse_unknown(values, known)
    return {name: known[name].accept(name, value) for name, value in values.items()}


def refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            hint = "".join(f"; did you mean '{near}'?" for near in difflib.get_close_matches(str(name), known, 1))
            raise SettingError(f"there is no setting '{name}'{hint}")


def _convert(value: Any, like: Any) -> Any:
    if isinstance(like, tuple):
        if isinstance(value, str):
            value = [part.strip() for part in value.strip("[] ").split(",") if part.strip()]
        items = [value] if isinstance(value, int | float) else value
        return tuple(_convert(item, like[0]) for item in items)
    if isinstance(like, bool):
        return bool(("false", "true").index(str(value).lower()))
    if isinstance(like, str):
        if not isinstance(value, str):
            raise TypeError
        return value
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise TypeError
    if isinstance(like, int) and number != int(number):
        raise ValueError
    return type(like)(number)
