"""Draw the README's pictures into docs/pictures.

python -m benchmarks.pictures speeds           # from the table in docs/performance.md
python -m benchmarks.pictures pipeline MODEL   # from a trace of two stages on the CPU
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from aserve import LLM
from tests.docs.pages import ROOT, rows

WORKLOADS = "1 stream", "64 chats", "256 short requests", "Long prompts"
STAGES, REQUESTS, STEPS_SHOWN = 2, 8, 16


def speeds():
    table = rows("docs/performance.md", "## Throughput on an H100")
    figure, axis = plt.subplots(figsize=(9, 3.2), layout="constrained")
    places = np.arange(len(table))
    for column, workload in enumerate(WORKLOADS, 1):
        ratios = [float(re.search(r"([\d.]+)\)", row[column])[1]) for row in table]
        bars = axis.bar(places + (column - 2.5) * 0.21, ratios, 0.2, label=workload)
        axis.bar_label(bars, fmt="%.2f", fontsize=6.5)
    axis.axhline(1, color="black", linewidth=0.8)
    axis.set_xticks(places, [row[0].replace("`", "") for row in table])
    axis.set(ylabel="tokens a second, over vLLM's", ylim=(0, 3.6))
    axis.legend(ncols=4, frameon=False)
    return figure


def trace_of(model):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "trace.json")
        with LLM(model, pp=STAGES, device="cpu", trace=str(path)) as llm:
            sampling = dict(max_tokens=2 * STEPS_SHOWN, ignore_eos=True)
            for stream in [llm.generate(f"{n}.", **sampling) for n in range(REQUESTS)]:
                stream.result()
            time.sleep(1)  # the ranks send their timelines twice a second
            return [span for span in json.loads(path.read_text()) if "step" in span["args"]]


def pipeline(model):
    spans = trace_of(model)
    # A step's `compute` span includes the wait for the stage before, which is left out.
    arrivals = {
        (span["pid"], span["args"]["step"]): span["ts"] + span["dur"]
        for span in spans
        if span["name"].startswith("receive")
    }
    shown = range(STEPS_SHOWN, 2 * STEPS_SHOWN)  # the prompts have been read by then
    work = [span for span in spans if span["name"] == "compute" and span["args"]["step"] in shown]
    zero = min(span["ts"] for span in work)
    figure, axis = plt.subplots(figsize=(9, 1.7), layout="constrained")
    for span in work:
        rank, step = span["pid"], span["args"]["step"]
        start, end = arrivals.get((rank, step), span["ts"]), span["ts"] + span["dur"]
        bar = dict(left=(start - zero) / 1e3, color=f"C{step % STAGES}", edgecolor="white")
        axis.barh(rank, (end - start) / 1e3, **bar)
    axis.set_yticks(range(STAGES), [f"stage {rank}" for rank in range(STAGES)])
    axis.set(xlabel="milliseconds", xlim=0, ylim=(STAGES - 0.4, -0.6))
    return figure


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": name, "font.size": 9}
    drawn = {"speeds": speeds, "pipeline": pipeline}[name](*arguments)
    drawn.savefig(ROOT / "docs/pictures" / f"{name}.svg", metadata={"Date": None})
