"""The published chat templates in the `trl` package, each in a folder with a tokenizer to match."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from tokenizers import Tokenizer

from aserve.core.convert import convert
from aserve.llm.prepare import Preparer
from aserve.text.chat import Chat
from tests.text.folders import write_folder

if not (_TRL := find_spec("trl")):
    pytest.skip("needs `pip install --no-deps trl`", allow_module_level=True)
_FILES = sorted(Path(_TRL.origin).parent.glob("chat_templates/*.jinja"))
SOURCES = {path.stem: path.read_text() for path in _FILES}
_SPECIAL = re.compile("<[|\uff5c][^<>\\s]*>|<\\w+\\|>|\\[/?[A-Z_]{4,}\\]|\uff5cDSML\uff5c")
_FOLDERS = TemporaryDirectory()
VOCAB_SIZE = 512


def folder_of(name):
    return Path(_FOLDERS.name) / name


@cache
def preparer_of(name):
    """Whatever looks like a special token in the template is one."""
    folder = write_folder(folder_of(name), SOURCES[name])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tags = {
        tag for tag in _SPECIAL.findall(SOURCES[name]) if "DSML" not in tag[1:-1] or len(tag) < 7
    }
    tokenizer.add_special_tokens(sorted(tags | {"\uff5cDSML\uff5c"}))
    tokenizer.save(str(folder / "tokenizer.json"))
    preparer = Preparer(folder, VOCAB_SIZE)
    preparer.window = 100_000
    return preparer


def prompt_of(name, messages, **fields):
    return preparer_of(name).chat_format.render(convert({"messages": messages, **fields}, Chat))[0]


def as_transformers_renders(name, messages, **variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    tokens = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    rendered = render_jinja_template([messages], chat_template=SOURCES[name], **tokens, **variables)
    return rendered[0][0]
