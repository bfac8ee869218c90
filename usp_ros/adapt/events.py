"""What an adapter tells of itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from usp_ros.settings import Settings


class Kind(Enum):
    """Each value names the event's counter in diagnostics, results and saved states."""

    UNFIT = "unfit runs"
    ROLLBACK = "rollbacks"
    REQUESTED_ROLLBACK = "requested rollbacks"
    RATE_REDUCTION = "rate reductions"
    WEATHER_CHANGE = "weather changes"
    RESET = "resets"
    LOAD = "loads"


@dataclass(frozen=True)
class Event:
    kind: Kind
    text: str
    revision: int

    def __str__(self) -> str:
        return f"{self.text} (revision {self.revision})"


@dataclass(frozen=True)
class Snapshot:
    """One moment of an adapter, for any thread to read."""

    settings: Settings
    revision: int
    steps: int
    loss: float
    learning_rate: float
    shifts: Mapping[str, float]  # by camera, of the weather that it last learned in
    counts: Mapping[str, int]
    engine: str  # that computes the published masks
