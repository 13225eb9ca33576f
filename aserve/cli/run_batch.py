"""Answer a file of requests in OpenAI's batch format. Run again, it does what is missing."""

import argparse
import gc
import logging
from contextlib import ExitStack
from pathlib import Path

from aserve.cli.flags import add_flags, read_flags
from aserve.cli.serve import fit_process_for_serving, refuse_shadowed_adapters
from aserve.cli.startup import MODEL_HELP, StartupDisplay
from aserve.core.logs import say
from aserve.core.options import Options
from aserve.workers.external import join_launcher

USAGE = "MODEL -i IN.jsonl -o OUT.jsonl"
EXAMPLES = """
aserve run-batch HuggingFaceTB/SmolLM2-135M-Instruct -i questions.jsonl -o answers.jsonl
aserve run-batch /models/llama -i questions.jsonl -o answers.jsonl --dp 8
# vLLM's flags for the engine work too. The log names each one that is not needed.
aserve run-batch --model /models/llama -i questions.jsonl -o answers.jsonl --trust-remote-code
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("--config", metavar="FILE", help="Flags in YAML, as `max-model-len: 4096`.")
    file = dict(type=Path, required=True, metavar="FILE")
    add("-i", "--input-file", help="A request on each line.", **file)  # type: ignore[arg-type]
    add("-o", "--output-file", help="Gets a row for each.", **file)  # type: ignore[arg-type]
    add("--served-model-name", metavar="TEXT", help="The model's name in requests and replies.")
    add_flags(parser, "engine", Options)


def run(arguments: argparse.Namespace) -> None:
    options, output = read_flags(arguments, Options), arguments.output_file
    model, name = arguments.model, arguments.served_model_name
    refuse_shadowed_adapters(options, [name or model])
    join_launcher()
    # Name the flags that are not needed, without the server's log line for each request.
    logging.getLogger("aserve.cli").setLevel((options.log_level or "info").upper())
    options = arguments.vllm.settle(model, options)
    # Imported here, since the other commands and `--help` need not wait for them.
    import uvloop

    from aserve.batch.results import Results
    from aserve.batch.run import run_batch
    from aserve.llm.engine import Engine

    with ExitStack() as undo:
        results = Results(arguments.input_file, output, undo)
        if results.kept:
            say(f"{output} has {results.kept:,} rows, and {results.missing:,} are missing.")
        if results.missing:
            display = StartupDisplay()
            undo.callback(display.clear)
            fit_process_for_serving()
            engine = Engine(model, options, on_progress=display.show, offline=True)

            def on_ready() -> None:
                display.summarize(engine)
                gc.freeze()

            engine.launch()  # on the main thread, where Ctrl-C can end a download
            at_once = 2 * options.dp * options.max_num_seqs  # so that a free row is filled at once
            uvloop.run(run_batch(engine, results, at_once, name, on_ready))
    say(f"{output} has {results.kept + results.written:,} rows, {results.errors:,} with errors.")
