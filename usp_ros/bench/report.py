"""One self-contained HTML page from result files."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jinja2
from markupsafe import Markup
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from usp_ros.bench.pages import template
from usp_ros.bench.results import Result, dropout, grouped
from usp_ros.errors import DataError

_MARKERS = "os^Dv"
# Names are drawn as they are, and as text that a reader can search.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}


def render(results: Sequence[Result]) -> str:
    try:
        with rc_context(_STYLE):  # type: ignore[arg-type]
            groups = [
                {
                    "columns": names,
                    "runs": runs,
                    "classes": list(
                        dict.fromkeys(c for run in runs for row in run["results"] for c in row["class_iou"])
                    ),
                    "charts": [chart for chart in (*_sweeps(runs), _over_time(runs), _against_latency(runs)) if chart],
                }
                for names, runs in grouped(results).items()
            ]
        return template("report.html.jinja").render(groups=groups, best=_best, dropout=dropout)
    except (KeyError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise DataError(f"a result file is damaged: {error!r}") from error


def window_middles(timeline: Sequence[Sequence[Any]]) -> list[tuple[float, Any]]:
    """A result has each window's end, which for the last one is the next condition's start."""
    starts = [0, *(end for end, _ in timeline)]
    return [((start + end) / 2, miou) for start, (end, miou) in zip(starts, timeline, strict=False)]


def _best(runs: Sequence[Result], place: int, name: str) -> float:
    return max(run["results"][place]["class_iou"].get(name) or 0 for run in runs)


def _sweeps(runs: Sequence[Result]) -> Iterator[Markup]:
    """The paper's Figures 6 and 7: one chart for each three or more runs that differ only in one number."""
    series: dict[tuple[str, str], dict[float, float]] = defaultdict(dict)
    for run in (run for run in runs if run.get("run") and run["mean_miou"] is not None):
        settings = run["run"]["settings"]
        for name in (name for name, value in settings.items() if type(value) in (int, float)):
            series[name, repr(sorted((settings | {name: None}).items()))][settings[name]] = run["mean_miou"]
    for (name, _), scores in series.items():
        if len(scores) >= 3:
            chart = Figure((10, 3), layout="constrained")
            axes, middle = chart.subplots(), sum(scores.values()) / len(scores)
            axes.plot(*zip(*sorted(scores.items()), strict=True), marker="o")
            axes.update_datalim([(min(scores), middle - 0.5), (min(scores), middle + 0.5)])  # so that noise looks flat
            axes.set(xlabel=name, ylabel="mean mIoU", xticks=sorted(scores))
            yield _svg(chart, [], f"mIoU against {name}")


def _over_time(runs: Sequence[Result]) -> Markup | None:
    if not (runs := [run for run in runs if all("timeline" in row for row in run["results"])]):
        return None
    chart = Figure((10, 3.8), layout="constrained")
    axes = chart.subplots()
    for index, run in enumerate(runs):
        start, points = 0, []
        for row in run["results"]:
            points += [(start + frame, miou) for frame, miou in window_middles(row["timeline"])]
            if index == 0:
                axes.axvline(start, color="0.85", zorder=0)
                axes.text(start, 1, f" {row['condition']}", transform=axes.get_xaxis_transform(), va="bottom", size=8)
            start += row["frames"] + row["unlabelled"]
        axes.plot(*zip(*points, strict=True), markersize=3, **_look(index))
    axes.set(xlabel="frame", ylabel="mIoU, in windows of 20 frames")
    return _svg(chart, runs, "mIoU over time")


def _against_latency(runs: Sequence[Result]) -> Markup | None:
    if not (runs := [run for run in runs if all("whole_frame" in row for row in run["results"])]):
        return None
    chart = Figure((10, 3.8), layout="constrained")
    titles = {"predict": "time to the mask (median, ms)", "whole_frame": "time with learning (median, ms)"}
    for axes, (key, title) in zip(chart.subplots(1, 2, sharey=True), titles.items(), strict=True):
        for index, run in enumerate(runs):
            time = sum(row[key]["p50_ms"] for row in run["results"]) / len(run["results"])
            axes.plot([time], [run["mean_miou"]], linestyle="", markersize=8, **_look(index))
        axes.set(xlabel=title, ylabel="mean mIoU", xlim=(0, None))
    return _svg(chart, runs, "Accuracy against latency")


def _look(index: int) -> dict:
    return {"color": colormaps["tab10"](index % 10), "marker": _MARKERS[index % len(_MARKERS)], "gid": "run"}


def _svg(chart: Figure, runs: Sequence[Result], title: str) -> Markup:
    lines = [line for line in chart.axes[0].lines if line.get_gid() == "run"]
    if runs:
        chart.legend(lines, [str(run["name"]) for run in runs], loc="outside right upper", frameon=False)
    chart.suptitle(title, x=0.01, ha="left", weight="bold")
    text = io.StringIO()
    chart.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])  # matplotlib has escaped the names
