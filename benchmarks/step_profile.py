"""Where a GPU step's time goes.

python -m benchmarks.step_profile FOLDER [STREAMS PROMPT OUTPUT]...
"""

import random
import sys
import time
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from tests.engine import Engine


def report(engine, streams, prompt, output):
    def run():
        prompts = [random.choices(range(100, 30000), k=prompt) for _ in range(streams)]
        start = time.perf_counter()
        engine.generate(prompts, max_tokens=output, temperature=1.0)
        return 1e3 * (time.perf_counter() - start)

    run()
    wall = run()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
    kernels = sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)
    busy = sum(kernel.device_time_total for kernel in kernels) / 1e3
    print(f"{streams} x {prompt}/{output}: {wall:.1f} ms, of which kernels {busy:.1f} ms")
    for kernel in kernels[:12]:
        share = kernel.device_time_total / 10 / busy
        print(f"  {share:4.1f}% {kernel.count:5} x {kernel.device_time:6.1f} us {kernel.key[:44]}")


if __name__ == "__main__":
    sizes = [int(size) for size in sys.argv[2:]] or [1, 128, 32, 256, 128, 32, 4, 8000, 16]
    with Engine(Path(sys.argv[1]), device="cuda", dtype="auto") as engine:
        for at in range(0, len(sizes), 3):
            report(engine, *sizes[at : at + 3])
