"""Latency against throughput. Needs matplotlib, from the `plots` extra."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import StrMethodFormatter

from aserve.bench.figures import Point

_PANELS = {
    "latency_ms": ("Whole request (s)", 1e-3),
    "first_token_ms": ("First token (ms)", 1.0),
    "token_gap_ms": ("Gap between tokens (ms)", 1.0),
}
_LINES = {"p50": ("-", "o"), "p99": (":", "^")}


def write_plot(points: Sequence[Point], model: str, path: Path) -> None:
    draw(points, model).savefig(path, dpi=130)


def draw(points: Sequence[Point], model: str) -> Figure:
    figure = Figure(figsize=(13, 4.6), layout="constrained")
    by_rate = any(point.rate for point in points)
    labels = "requests a second" if by_rate else "concurrent streams"
    figure.suptitle(_literal(f"{model} (points are labelled with {labels})"))
    workloads = [*dict.fromkeys(point.workload for point in points)]
    ordered = sorted(points, key=lambda point: point.rate or point.concurrency or 0)
    for axes, (field, (title, scale)) in zip(figure.subplots(1, 3), _PANELS.items(), strict=True):
        for number, workload in enumerate(workloads):
            own = [each for each in ordered if each.workload == workload and getattr(each, field)]
            _draw_curve(axes, own, field, scale, f"C{number}")
        axes.update_datalim([(0, 0)])  # or the margin could be too thin for a label
        axes.margins(0.1)
        axes.set(xlabel="Output tokens/s", ylabel=title, xlim=(0, None), ylim=(0, None))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.locator_params("x", nbins=6)
        axes.grid(alpha=0.3)
    keys = [Line2D([], [], color=f"C{number}", linewidth=6) for number in range(len(workloads))]
    keys += [Line2D([], [], color="grey", ls=line, marker=mark) for line, mark in _LINES.values()]
    names = [*map(_literal, workloads), *_LINES]
    figure.legend(keys, names, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def _draw_curve(axes: Axes, points: list[Point], field: str, scale: float, color: str) -> None:
    throughputs = [point.output_tokens_per_s for point in points]
    for percentile, (line, mark) in _LINES.items():
        times = [scale * getattr(getattr(point, field), percentile) for point in points]
        axes.plot(throughputs, times, color=color, linestyle=line, marker=mark, markersize=5)
    for point, throughput, top in zip(points, throughputs, times, strict=True):
        label = f"{point.rate or point.concurrency:g}"
        place = (throughput, top)
        axes.annotate(label, place, (-4, 5), textcoords="offset points", ha="right", color=color)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib reads what lies between two as a formula
