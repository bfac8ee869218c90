"""The settings of the model and its adaptation, and the presets. The defaults are the `realtime` preset."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from usp_ros.declare import accept_all, setting
from usp_ros.errors import SettingError

DEFAULT_MODEL = "nvidia/segformer-b5-finetuned-cityscapes-1024-1024"
PAPER_PROMPTS = ("S", "M", "L", "H")
JITTERS = ("brightness", "contrast", "saturation", "hue")

PRESETS: dict[str, dict[str, Any]] = {
    "realtime": {},
    "paper": {
        "one_pass": False,
        "learning_rate": 3e-4,
        "adam_beta1": 0.9,
        "teacher_momentum": 0.99,
        "source_pull": 0.0,
        "statistics_weight": 0.0,
        "consistency_weight": 1.0,
        "prompt": "M",
        "prompt_zero_start": False,
        "prompt_learning_rate": 3e-4,
        "prompt_pull": 0.0,
        "prompt_pace": 0.01,
        "prompt_keep": 0.5,
        "weather_reset": False,
        "guard": False,
    },
}
# A baseline has its own values under either preset, which then decides only whether the guard is on.
_BASELINE: dict[str, Any] = {"adam_beta1": 0.9, "weather_reset": False, "teacher_momentum": 0.999}
_COTTA = _BASELINE | {"learning_rate": 7.5e-6, "scales": (0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0)}
METHOD_VALUES: dict[str, dict[str, Any]] = {
    "source": {"weather_reset": False},
    "tent": _BASELINE | {"learning_rate": 7.5e-6},
    "cotta": _COTTA,
    "vdp": _BASELINE | {"prompt_learning_rate": 1e-2, "teacher_momentum": 0.99},
    "dept": _BASELINE | {"learning_rate": 7.5e-6, "prompt_learning_rate": 1e-3, "teacher_momentum": 0.99},
    "svdp": _COTTA | {"learning_rate": 1e-4, "prompt_learning_rate": 1e-4},
    "usp": {},
}


@dataclass(frozen=True)
class Settings:
    model: str = setting(DEFAULT_MODEL, "A SegFormer checkpoint: a hub name, a folder, or demo.")
    device: str = setting("auto", "Where it runs.", pattern=(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda, cuda:N"))
    precision: str = setting(
        "auto", "Compute precision; what is learned stays in fp32.", choices=("auto", "fp32", "bf16", "fp16")
    )
    size: str = setting(
        "auto",
        "The network's input. auto keeps the camera's shape and shrinks it to the pixel count of 960x540.",
        pattern=(r"auto|\d+x\d+", "auto, WIDTHxHEIGHT"),
    )
    method: str = setting("usp", "How to adapt; source is the frozen model.", choices=tuple(METHOD_VALUES))
    preset: str = setting("realtime", "Gives the defaults of the settings below.", choices=tuple(PRESETS))
    mode: str = setting(
        "adapt",
        "frozen stops all learning; shadow publishes the source's masks and learns on the side.",
        choices=("adapt", "frozen", "shadow"),
        live=True,
    )
    seed: int = setting(0, "Seeds every random draw.", limits=(0, 999_999))
    learn_every: int = setting(1, "Learn from at most one frame in this many.", limits=(1, 100_000), live=True)
    learning_rate: float = setting(6e-5, "Adam's rate for the network.", limits=(0, 1), live=True)
    adam_beta1: float = setting(0.5, "Adam's momentum.", limits=(0, 0.999))
    one_pass: bool = setting(
        True, "One pass gives mask, entropy and pseudo-label. Otherwise the teacher has its own pass and views."
    )
    teacher_momentum: float = setting(0.0, "The share of itself that the teacher keeps (alpha).", limits=(0, 1))
    source_pull: float = setting(0.1, "How far each step moves the student back to the source.", limits=(0, 1))
    statistics_weight: float = setting(1.0, "Weight of the loss on the head's statistics.", limits=(0, 100))
    class_matching: bool = setting(True, "Discount what the scene's class mix explains of those statistics.")
    consistency_weight: float = setting(0.5, "Weight of the loss against the pseudo-label.", limits=(0, 100))
    confidence_threshold: float = setting(0.69, "Pseudo-labels need more confidence than this.", limits=(0, 1))
    scales: tuple[float, ...] = setting(
        (0.5, 0.75, 1.0, 1.25, 1.5, 1.75), "The teacher's views, unless one_pass.", limits=(0.1, 4)
    )
    jitter: tuple[str, ...] = setting(JITTERS, "Colour changes in those views.", choices=("none", *JITTERS))
    loss_per_view: bool = setting(False, "Take one step for each view, instead of one against their mean.")
    prompt: str = setting(
        "tone",
        "tone corrects haze, streaks and colour; S to H are the paper's.",
        choices=("none", "tone", *PAPER_PROMPTS),
    )
    prompt_zero_start: bool = setting(True, "S to H end in tanh and start at zero, instead of ending in a sigmoid.")
    prompt_learning_rate: float = setting(
        0.06, "Adam's rate for the prompt; 0.001 for a zero-started S to H.", limits=(0, 10), live=True
    )
    prompt_pull: float = setting(0.025, "How far each step moves the prompt back to its start.", limits=(0, 1))
    prompt_pace: float = setting(
        0.0, "The prompt keeps this share of a step, times the mean entropy; 0 keeps all of it.", limits=(0, 1)
    )
    prompt_keep: float = setting(1.0, "Prompt dropout: the chance that a strong value stays (p).", limits=(0, 1))
    prompt_threshold: float = setting(0.85, "Prompt dropout: values above this are strong (tau).", limits=(0, 1))
    weather_reset: bool = setting(True, "Start again from the source when the picture's look changes.")
    guard: bool = setting(True, "Skip unfit frames, and roll back on collapse or drift.")
    max_drift: float = setting(
        0.015, "Distance from the source weights, over their size, that rolls back.", limits=(0, 10)
    )
    probation: int = setting(
        30, "Steps that must pass well after a state before it counts as good.", limits=(1, 100_000)
    )


def resolve(chosen: Mapping[str, Any]) -> Settings:
    """Defaults, then the preset, then the method's own values, then what the user chose."""
    chosen = accept_all(Settings, chosen)
    if chosen.get("size", "auto") != "auto" and not all(32 <= int(side) <= 8192 for side in chosen["size"].split("x")):
        raise SettingError(f"size cannot be {chosen['size']}; each side takes 32 to 8192")
    preset = chosen.get("preset", Settings.preset)
    values = PRESETS[preset] | METHOD_VALUES[chosen.get("method", Settings.method)]
    if preset == "realtime" and chosen.get("prompt") in PAPER_PROMPTS:
        values = {"prompt_learning_rate": 1e-3} | values
    return Settings(**values | chosen)


def title(settings: Settings) -> str:
    model = "the demo model" if settings.model == "demo" else settings.model
    return f"{settings.method} (preset {settings.preset}) on {model}"
