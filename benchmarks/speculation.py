"""One stream's speed with and without n-gram drafts: python -m benchmarks.speculation MODEL"""

import statistics
import sys
import time

from aserve import LLM

PASSAGE = (
    "The harbour at Wexley was built in 1820 to ship slate from the quarries in the hills. At its "
    "height it employed four hundred men, and a narrow railway brought the stone down twice a day. "
    "Trade fell away after the war, when tiles became cheaper, and the last cargo left in 1951. "
    "Today the quay is used by a few fishing boats and a ferry that crosses to the island in "
    "summer. The old customs house has become a museum, where visitors can see the tools of the "
    "quarrymen and a model of the railway. A footpath follows the track bed up to the workings."
)
TASKS = {
    "edit": (f"Repeat this text exactly, but change 1820 to 1830.\n\n{PASSAGE}", 0.0),
    "invent": ("Write a long story about a lighthouse keeper.", 1.0),
}


def rate(llm, prompt, temperature, seed):
    start = time.perf_counter()
    messages = [{"role": "user", "content": prompt}]
    reply = llm.chat(messages, temperature=temperature, seed=seed, max_tokens=256).result()
    return len(reply.token_ids) / (time.perf_counter() - start), reply.text


if __name__ == "__main__":
    for speculative in None, "ngram":
        with LLM(sys.argv[1], speculative=speculative) as llm:
            for name, task in TASKS.items():
                rates, texts = zip(*(rate(llm, *task, seed) for seed in range(7)), strict=True)
                print(f"{speculative} {name}: {statistics.median(rates):.0f} tokens/s", end=", ")
                print(f"{len(texts[0])} characters from {texts[0][:50]!r}")
