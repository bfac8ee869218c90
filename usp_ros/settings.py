"""The settings of the model and its adaptation. Each method has a class of its own, with only those that it uses."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from usp_ros.declare import Rule, accept_all, refuse_unknown, rules, setting
from usp_ros.errors import SettingError

DEFAULT_MODEL = "nvidia/segformer-b5-finetuned-cityscapes-1024-1024"
PAPER_PROMPTS = ("S", "M", "L", "H")
JITTERS = ("brightness", "contrast", "saturation", "hue")
_METHOD_NAMES = ("source", "tent", "cotta", "vdp", "dept", "svdp", "usp")

# Those that several methods declare, each with its own default.
_rate = partial(setting, description="Adam's rate for the network.", limits=(0, 1), live=True)
_prompt_rate = partial(setting, description="Adam's rate for the prompt.", limits=(0, 10), live=True)
_momentum = partial(setting, description="Adam's momentum.", limits=(0, 0.999))
_teacher = partial(setting, description="The share of itself that the teacher keeps (alpha).", limits=(0, 1))
_confidence = partial(setting, 0.69, "Pseudo-labels need more confidence than this.", limits=(0, 1))
_scales = partial(setting, description="The sizes of the teacher's views.", limits=(0.1, 4))


@dataclass(frozen=True, init=False)
class Settings:
    """`Settings(**chosen)` checks the values, fills in the preset's, and is of the chosen method's class."""

    model: str = setting(
        DEFAULT_MODEL, "A hub name, a checkpoint's folder, an mmsegmentation .pth, an .onnx file, or demo."
    )
    device: str = setting("auto", "Where it runs.", pattern=(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda, cuda:N"))
    precision: str = setting(
        "auto", "Compute precision; what is learned stays in fp32.", choices=("auto", "fp32", "bf16", "fp16", "int8")
    )
    engine: str = setting(
        "auto",
        "What computes the masks while the weights stay fixed. auto is the fastest that is installed.",
        choices=("auto", "torch", "openvino", "onnxruntime"),
    )
    size: str = setting(
        "auto",
        "The network's input. auto keeps the camera's shape and shrinks it to the pixel count of 960x540.",
        pattern=(r"auto|\d+x\d+", "auto, WIDTHxHEIGHT"),
    )
    method: str = setting("usp", "How to adapt; source is the model as it was loaded.", choices=_METHOD_NAMES)
    preset: str = setting("realtime", "Gives the defaults of the other settings.", choices=("realtime", "paper"))
    mode: str = setting(
        "adapt",
        "frozen stops all learning; shadow publishes the source's masks and learns on the side.",
        choices=("adapt", "frozen", "shadow"),
        live=True,
    )
    class_map: tuple[str, ...] = setting(
        ("none",),
        "Merges and renames the published classes, as in [drivable=road, vehicle=car+truck+bus, other=*].",
        pattern=(r"none|[^=]*[^=\s][^=]*=[^=]+", "none, NAME=CLASS+CLASS"),
    )
    seed: int = setting(0, "Seeds every random draw.", limits=(0, 999_999))
    learn_every: int = setting(1, "Learn from at most one frame in this many.", limits=(1, 100_000), live=True)
    guard: bool = setting(
        True, "Skip unfit frames, bound what learning does to the output, and roll back on a failure.", paper=False
    )
    max_drift: float = setting(
        0.015, "Distance from the source weights, over their size, that rolls back.", limits=(0, 10)
    )
    probation: int = setting(
        30, "Steps that must pass well after a state before it counts as good.", limits=(1, 100_000)
    )

    def __new__(cls, **chosen: Any) -> Any:
        return object.__new__(_group(method_of(chosen)) if cls is Settings else cls)

    def __init__(self, **chosen: Any) -> None:
        own = rules(type(self))
        refuse_unknown(chosen, EVERY_RULE)
        for name in chosen.keys() - own.keys():
            users = [method for method, group in METHOD_SETTINGS.items() if name in rules(group)]
            raise SettingError(
                f"method {method_of(chosen)} does not use {name}, so leave it out. It is for {', '.join(users)}"
            )
        chosen = accept_all(own, chosen)
        if chosen.get("size", "auto") != "auto" and not all(32 <= int(n) <= 8192 for n in chosen["size"].split("x")):
            raise SettingError(f"size cannot be {chosen['size']}; each side takes 32 to 8192")
        paper = chosen.get("preset") == "paper"
        defaults = {
            name: rule.paper if paper and rule.paper is not None else rule.default for name, rule in own.items()
        }
        if not paper and chosen.get("prompt") in PAPER_PROMPTS:
            defaults["prompt_learning_rate"] = 1e-3
        if (defaults | chosen).get("learn") == "all" and not paper:
            defaults["learning_rate"] = 6e-5
        vars(self).update(defaults | chosen, method=method_of(chosen), _chosen=chosen)

    def but(self, **changes: Any) -> "Settings":
        """Defaults that depend on what changes follow it."""
        return Settings(**vars(self)["_chosen"] | changes)

    @property
    def rates(self) -> tuple[float, float]:
        """Of the network and of the prompt."""
        return vars(self).get("learning_rate", 0.0), vars(self).get("prompt_learning_rate", 0.0)

    @property
    def title(self) -> str:
        return f"{self.method} (preset {self.preset}) on {'the demo model' if self.model == 'demo' else self.model}"


@dataclass(frozen=True, init=False)
class SourceSettings(Settings):
    pass


@dataclass(frozen=True, init=False)
class TentSettings(Settings):
    learning_rate: float = _rate(7.5e-6)
    adam_beta1: float = _momentum(0.9)


@dataclass(frozen=True, init=False)
class CottaSettings(TentSettings):
    teacher_momentum: float = _teacher(0.999)
    confidence_threshold: float = _confidence()
    scales: tuple[float, ...] = _scales((0.5, 0.75, 1.0, 1.25, 1.5, 1.75, 2.0))


@dataclass(frozen=True, init=False)
class SvdpSettings(CottaSettings):
    learning_rate: float = _rate(1e-4)
    prompt_learning_rate: float = _prompt_rate(1e-4)


@dataclass(frozen=True, init=False)
class VdpSettings(Settings):
    prompt_learning_rate: float = _prompt_rate(1e-2)
    adam_beta1: float = _momentum(0.9)
    teacher_momentum: float = _teacher(0.99)
    confidence_threshold: float = _confidence()


@dataclass(frozen=True, init=False)
class DeptSettings(VdpSettings):
    learning_rate: float = _rate(7.5e-6)
    prompt_learning_rate: float = _prompt_rate(1e-3)


@dataclass(frozen=True, init=False)
class UspSettings(Settings):
    learn: str = setting(
        "light",
        "light learns a prompt and a few biases for each camera; all learns every weight, at 6e-05 under realtime.",
        choices=("light", "all"),
        paper="all",
    )
    weather_reset: bool = setting(
        True, "Give each weather a state of its own, which starts from the source and is remembered.", paper=False
    )
    learning_rate: float = _rate(0.01, paper=3e-4)
    adam_beta1: float = _momentum(0.3, paper=0.9)
    one_pass: bool = setting(
        True,
        "One pass gives mask, entropy and pseudo-label. Otherwise the teacher has its own pass and views.",
        paper=False,
    )
    teacher_momentum: float = _teacher(0.0, paper=0.99)
    source_pull: float = setting(
        0.1, "How far each step moves the student back to the source.", limits=(0, 1), paper=0.0
    )
    statistics_weight: float = setting(1.0, "Weight of the loss on the head's statistics.", limits=(0, 100), paper=0.0)
    class_matching: bool = setting(True, "Discount what the scene's class mix explains of those statistics.")
    entropy_weight: float = setting(0.5, "Weight of the mean entropy.", limits=(0, 100), paper=0.0)
    consistency_weight: float = setting(0.0, "Weight of the loss against the pseudo-label.", limits=(0, 100), paper=1.0)
    confidence_threshold: float = _confidence()
    scales: tuple[float, ...] = _scales((0.5, 0.75, 1.0, 1.25, 1.5, 1.75))
    jitter: tuple[str, ...] = setting(JITTERS, "Colour changes in those views.", choices=("none", *JITTERS))
    loss_per_view: bool = setting(False, "Take one step for each view, instead of one against their mean.")
    prompt: str = setting(
        "tone",
        "tone makes photographic corrections; S to H are the paper's, and learn at 0.001 under realtime.",
        choices=("none", "tone", *PAPER_PROMPTS),
        paper="M",
    )
    prompt_entropy: bool = setting(True, "The entropy steers the prompt. Turn it off to see what that earns.")
    prompt_zero_start: bool = setting(
        True, "S to H end in tanh and start at zero, instead of ending in a sigmoid.", paper=False
    )
    prompt_learning_rate: float = _prompt_rate(0.1, paper=3e-4)
    prompt_pull: float = setting(
        0.02, "How far each step moves the prompt back to its start.", limits=(0, 1), paper=0.0
    )
    prompt_pace: float = setting(
        0.0,
        "The prompt keeps this share of a step, times the mean entropy; 0 keeps all of it.",
        limits=(0, 1),
        paper=0.01,
    )
    prompt_keep: float = setting(
        1.0, "Prompt dropout: the chance that a strong value stays (p).", limits=(0, 1), paper=0.5
    )
    prompt_threshold: float = setting(0.85, "Prompt dropout: values above this are strong (tau).", limits=(0, 1))


_CLASSES = (SourceSettings, TentSettings, CottaSettings, VdpSettings, DeptSettings, SvdpSettings, UspSettings)
METHOD_SETTINGS: dict[str, type[Settings]] = dict(zip(_METHOD_NAMES, _CLASSES, strict=True))
EVERY_RULE: dict[str, Rule] = {name: rule for group in _CLASSES for name, rule in rules(group).items()}


def method_of(chosen: Mapping[str, Any]) -> str:
    """An ONNX file cannot learn."""
    return chosen.get("method", "source" if str(chosen.get("model")).lower().endswith(".onnx") else Settings.method)


def used_by(method: str, chosen: Mapping[str, Any]) -> dict[str, Any]:
    """`chosen` without the settings that are only for other methods."""
    foreign = EVERY_RULE.keys() - rules(_group(method)).keys()
    return {name: value for name, value in chosen.items() if name not in foreign}


def _group(method: Any) -> type[Settings]:
    return METHOD_SETTINGS[EVERY_RULE["method"].accept("method", method)]
