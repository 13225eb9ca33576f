"""Folders as `save_pretrained` and fine-tuning tools leave them tokenize as in transformers."""

import json
import shutil

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, processors

from aserve.core.convert import convert
from aserve.core.errors import StartupError
from aserve.core.matchers import load_vocabulary
from aserve.llm.params import Params
from aserve.llm.prepare import Preparer
from aserve.text.chat import Chat
from aserve.text.tokenizer import Tokenizer
from tests.checkpoints import TEMPLATE
from tests.text.folders import edit, write_folder
from tests.text.replies import reply_of_ids

TEXTS = ["Hi Hi", " Hi", "Hi</s>Hi <new> x<pad>", "Hi </s> é<think>\n\n12"]
NEW = dict(content="<new>", lstrip=True, rstrip=False, normalized=False, single_word=False)


def write_sentencepiece(folder, model_type="llama"):
    """As Llama 2's was converted, with a normalizer that puts in the space."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "H", "▁H", "i", "▁Hi"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    merges = [("▁", "H"), ("▁H", "i")]
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    inner.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    inner.add_special_tokens(pieces[:3])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    write_folder(folder, TEMPLATE, model_type=model_type)
    inner.save(str(folder / "tokenizer.json"))
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    return folder


def assert_as_in_transformers(folder):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder)
    ours = Tokenizer(folder)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text, add_special_tokens=True, limit=99) == ids
        assert ours.decode(ids) == theirs.decode(ids)
        shown = [id for id in ids if id not in ours.special]
        assert ours.decode(shown) == theirs.decode(ids, skip_special_tokens=True)
    return theirs


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_bos_token": True},
        {"add_eos_token": True},
        {"pad_token": "<pad>"},
        {"pad_token": "<think>"},
        {"additional_special_tokens": ["<new>"]},
        {"extra_special_tokens": ["<new>"]},
        {"extra_special_tokens": {"image_token": "<new>"}},
        {"added_tokens_decoder": {"267": NEW | {"special": False}}},
        {"added_tokens_decoder": {"2": NEW | {"content": "</s>", "special": True}}},
        {"split_special_tokens": True},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"tokenizer_class": "LlamaTokenizerFast"},
    ],
    ids=str,
)
def test_settings_amend_the_file(tmp_path, settings):
    folder = write_folder(tmp_path / "edited")
    edit(folder / "tokenizer_config.json", **settings)
    assert_as_in_transformers(folder).save_pretrained(tmp_path / "saved")
    shutil.copy(folder / "config.json", tmp_path / "saved")
    assert_as_in_transformers(tmp_path / "saved")


@pytest.mark.parametrize("model_type", ["llama", "mistral", "mixtral"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"legacy": True}, {"add_prefix_space": False}, {"add_bos_token": False}],
    ids=str,
)
def test_sentencepiece(tmp_path, model_type, settings):
    folder = write_sentencepiece(tmp_path, model_type)
    edit(folder / "tokenizer_config.json", **settings)
    assert_as_in_transformers(folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [("added_tokens.json", {"<new>": 267}), ("special_tokens_map.json", {"eos_token": NEW})],
)
def test_the_older_files(tmp_path, name, content):
    (write_folder(tmp_path) / name).write_text(json.dumps(content))
    theirs = assert_as_in_transformers(tmp_path)
    assert load_vocabulary(tmp_path, 320).is_special_token(theirs.convert_tokens_to_ids("<new>"))


def test_padding_and_truncation_left_from_training(tmp_path):
    inner = tokenizers.Tokenizer.from_file(str(write_folder(tmp_path) / "tokenizer.json"))
    inner.enable_padding(length=50)
    inner.enable_truncation(3)
    inner.save(str(tmp_path / "tokenizer.json"))
    assert_as_in_transformers(tmp_path)


def test_faulty_settings_are_named(tmp_path):
    edit(write_folder(tmp_path) / "tokenizer_config.json", added_tokens_decoder={"7": {}})
    with pytest.raises(StartupError, match=r"tokenizer's settings.*content"):
        Tokenizer(tmp_path)


def test_a_sentencepiece_chat_reply_starts_with_no_space(tmp_path):
    preparer = Preparer(write_sentencepiece(tmp_path), 320)
    preparer.window = 99
    asked = [{"role": "user", "content": "Hi"}]
    going_on = {"messages": [*asked, {"role": "assistant", "content": "Oh"}]}
    jobs = [
        preparer.chat(convert({"messages": asked}, Chat), Params()),
        preparer.chat(convert(going_on | {"continue_final_message": True}, Chat), Params()),
        preparer.completion("Oh", Params()),
    ]
    ids = [preparer.tokenizer.id_of("▁Hi")] * 2
    texts = [reply_of_ids(preparer, job, ids).completion().text for job in jobs]
    assert texts == ["Hi Hi", " Hi Hi", " Hi Hi"]
