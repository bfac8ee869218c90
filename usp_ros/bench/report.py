"""One self-contained HTML page from result files."""

import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from usp_ros.bench.results import Result, figure, grouped
from usp_ros.errors import DataError

_MARKERS = "os^Dv"
# Names are drawn as they are, and as text that a reader can search.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False}


def render(results: Sequence[Result]) -> str:
    pages = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    pages.filters["figure"] = figure
    try:
        with rc_context(_STYLE):  # type: ignore[arg-type]
            groups = [
                {
                    "columns": names,
                    "runs": runs,
                    "classes": list(
                        dict.fromkeys(c for run in runs for row in run["results"] for c in row["class_iou"])
                    ),
                    "charts": [chart for chart in (_over_time(runs), _against_latency(runs)) if chart],
                }
                for names, runs in grouped(results).items()
            ]
        return pages.get_template("report.html.jinja").render(groups=groups)
    except (KeyError, TypeError, ValueError, jinja2.UndefinedError) as error:
        raise DataError(f"a result file is damaged: {error!r}") from error


def _over_time(runs: Sequence[Result]) -> Markup | None:
    if not (runs := [run for run in runs if all("timeline" in row for row in run["results"])]):
        return None
    chart = Figure((10, 3.8), layout="constrained")
    axes = chart.subplots()
    for index, run in enumerate(runs):
        start, points = 0, []
        for row in run["results"]:
            points += [(start + frame, miou) for frame, miou in row["timeline"]]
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
    chart.legend(lines, [str(run["name"]) for run in runs], loc="outside right upper", frameon=False)
    chart.suptitle(title, x=0.01, ha="left", weight="bold")
    text = io.StringIO()
    chart.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])  # matplotlib has escaped the names
