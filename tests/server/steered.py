"""`python -m tests.server.steered serve FOLDER` is the real server, with its replies dictated.

With tools, the model says the text of the variable CALL until its prompt holds a password, and then
ANSWER with that password in place of PASSWORD. A grammar makes it, so real ranks write each token.
Each request's token counts are added to the file that USAGE names.
"""

import dataclasses
import json
import os
import re
import sys
from pathlib import Path

import msgspec
from llguidance import LLMatcher

from aserve.cli.main import main
from aserve.core.matchers import load_vocabulary, new_matcher
from aserve.llm.prepare import Preparer
from aserve.server.metrics import Metrics

prepare, observe = Preparer.chat, Metrics._observe
dictated = set()


def steered(preparer, chat, params):
    job = prepare(preparer, chat, params)
    found = re.search(r"swordfish\d+", preparer.tokenizer.decode(job.prompt))
    text = os.environ["ANSWER"].replace("PASSWORD", found[0]) if found else os.environ["CALL"]
    text = text if chat.tools else "Fine."
    if job.sampling.grammar and chat.tools:  # the request's own grammar has to allow that reply
        matcher = new_matcher(load_vocabulary(FOLDER, preparer.vocab_size), job.sampling.grammar)
        ids = preparer.tokenizer.encode(text, add_special_tokens=False, limit=1000)
        assert matcher.consume_tokens(ids) and matcher.is_accepting(), matcher.get_error()
    grammar = LLMatcher.grammar_from_lark(f"start: {json.dumps(text)}")
    if chat.tools:
        dictated.add(grammar)
    return dataclasses.replace(job, sampling=msgspec.structs.replace(job.sampling, grammar=grammar))


def recorded(metrics, generation):
    observe(metrics, generation)
    if generation.job.sampling.grammar in dictated:
        with open(os.environ["USAGE"], "a") as usage:
            print(len(generation.job.prompt), generation.cached_tokens, file=usage)


if __name__ == "__main__":
    FOLDER = Path(sys.argv[2])
    Preparer.chat, Metrics._observe = steered, recorded
    main()
