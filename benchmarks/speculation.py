"""What drafts gain for one stream, on greedy replies that stop at the end token.

python -m benchmarks.speculation MODEL QUESTIONS COUNT PROPOSER...

QUESTIONS is a JSONL file with a "question" on each line, such as GSM8K's. A proposer is `none`,
`ngram`, `mtp`, `dspark`, or a drafter's folder or name.
"""

import json
import sys
import time
from pathlib import Path

from aserve import LLM

MAX_TOKENS = 320


def read_chats(path, count):
    lines = Path(path).read_text().splitlines()[:count]
    return [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]


def options_of(proposer):
    if proposer == "none":
        return {}
    return {"speculative" if proposer in ("ngram", "mtp", "dspark") else "draft_model": proposer}


def measure(llm, chats):
    """A reply that reaches the limit has usually fallen into a loop, which flatters any drafter."""
    replies = tokens = steps = seconds = 0
    for chat in chats:
        accepted, start = llm.status()["accepted_tokens"], time.perf_counter()
        reply = llm.chat(chat, temperature=0, max_tokens=MAX_TOKENS).result()
        if reply.finish_reason == "stop":
            seconds += time.perf_counter() - start
            replies += 1
            tokens += len(reply.token_ids)
            steps += len(reply.token_ids) - (llm.status()["accepted_tokens"] - accepted)
    return (
        f"{tokens / steps:.2f} tokens a step and {tokens / seconds:.1f} a second, "
        f"over {tokens} tokens of {replies} replies"
    )


if __name__ == "__main__":
    model, questions, count, *proposers = sys.argv[1:]
    for proposer in proposers:
        with LLM(model, max_model_len=1024, **options_of(proposer)) as llm:
            print(f"{proposer}: {measure(llm, read_chats(questions, int(count)))}", flush=True)
