"""Can `aserve bench` keep up? Run it on a server that only writes tokens, at a known pace.

    python benchmarks/bench_client.py [TOKENS_A_SECOND]

Each token is its own event, HTTP chunk and write, which is the most a server can ask of a client.
"""

import asyncio
import json
import re
import sys
import time

import uvloop

STREAMS, TOKENS = 256, 512


def chunk(**fields):
    envelope = {"id": "cmpl-" + "0" * 24, "object": "text_completion", "created": 0, "model": "m"}
    event = b"data: %b\n\n" % json.dumps(envelope | fields).encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
TOKEN = chunk(choices=[{"index": 0, "text": " word", "logprobs": None, "finish_reason": None}])


async def measure(tokens_a_second):
    remaining = {}  # by connection: tokens still to write, and what follows them

    async def answer(reader, writer):
        while await reader.readline():
            length = re.search(rb"Content-Length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            body = json.loads(await reader.readexactly(int(length[1])))
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
            last = chunk(choices=[{"text": "", "finish_reason": "length"}], usage=usage)
            writer.write(HEAD)
            remaining[writer] = [body["max_tokens"], last + b"0\r\n\r\n"]
        writer.close()

    async def step_for_ever():
        due = time.monotonic()
        while True:
            due = max(due + STREAMS / tokens_a_second, time.monotonic() - 0.05)
            await asyncio.sleep(due - time.monotonic())
            for writer, state in [*remaining.items()]:
                state[0] -= 1
                writer.write(TOKEN if state[0] else TOKEN + remaining.pop(writer)[1])

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1024)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    flags = f"--model m --concurrency {STREAMS} --output-len {TOKENS} --json -".split()
    stepping = asyncio.create_task(step_for_ever())
    client = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "aserve", "bench", url, *flags, stdout=asyncio.subprocess.PIPE
    )
    (point,) = json.loads((await client.communicate())[0])["points"]
    stepping.cancel()
    print(
        f"offered {tokens_a_second:,.0f} tokens/s, measured {point['output_tokens_per_s']:,.0f}, "
        f"with {point['client_cpu_share']:.0%} of a core; the median gap was "
        f"{point['token_gap_ms']['p50']:.2f} ms, of {1e3 * STREAMS / tokens_a_second:.2f} offered"
    )


if __name__ == "__main__":
    uvloop.run(measure(float(sys.argv[1]) if sys.argv[1:] else 60_000))
