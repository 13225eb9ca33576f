"""One stream's time for a token on a GPU, after prompts of several lengths.

python -m benchmarks.long_context FOLDER [CONTEXT]...
"""

import random
import sys
import time
from pathlib import Path

from tests.engine import Engine

TOKENS = 512


def token_milliseconds(engine, context):
    """From the first token to the last, through the scheduler, so the prefill is left out."""
    retire, times = engine.scheduler.retire, []

    def timed(result):
        if (output := retire(result)).ids:
            times.append(time.perf_counter())
        return output

    engine.scheduler.retire = timed
    prompt = random.choices(range(100, 30000), k=context)
    engine.generate([prompt], max_tokens=TOKENS, temperature=1.0)
    engine.scheduler.retire = retire
    return 1e3 * (times[-1] - times[0]) / (len(times) - 1)


if __name__ == "__main__":
    contexts = [int(word) for word in sys.argv[2:]] or [128, 4000, 128_000]
    # Few sizes of step make for a quick start, and one stream needs no others.
    sizes = dict(max_num_seqs=1, max_num_batched_tokens=512, max_model_len=max(contexts) + TOKENS)
    with Engine(
        Path(sys.argv[1]), device="cuda", dtype="auto", moe_backend="triton", **sizes
    ) as engine:
        for context in contexts:
            took = token_milliseconds(engine, context)
            print(f"at a context of {context}: {took:.3f} ms, or {1e3 / took:.0f} tokens/s")
