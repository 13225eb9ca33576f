import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, processors

from aserve.core.errors import RequestError, StartupError
from aserve.text.detokenizer import Detokenizer
from aserve.text.markers import MarkerScanner
from aserve.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """Built as Llama 2's is: a block for a space, bytes as a fallback, and a BOS in front."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "P", "▁P"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "P")], byte_fallback=True))
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    inner.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    inner.add_special_tokens(pieces[:3])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder = tmp_path_factory.mktemp("sentencepiece")
    inner.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def byte_level(smollm):
    return Tokenizer(smollm)


def stream(tokenizer, text):
    ids = tokenizer.encode(text, add_special_tokens=False, limit=1000)
    return list(map(Detokenizer(tokenizer, tokenizer.special).add, ids))


def test_a_character_spread_over_tokens_comes_whole(byte_level, sentencepiece):
    for tokenizer in (byte_level, sentencepiece):
        pieces = stream(tokenizer, "🦜鱻")
        assert "" in pieces
        assert "".join(pieces).strip() == "🦜鱻"


def test_the_first_token_keeps_its_space(sentencepiece):
    assert "".join(stream(sentencepiece, "Paris")) == " Paris"


@settings(max_examples=200, deadline=None, derandomize=True)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1))
def test_streamed_text_is_the_librarys(byte_level, sentencepiece, text):
    ids = byte_level.encode(text, add_special_tokens=False, limit=1000)
    decoded = byte_level.decode(ids)
    assert decoded.startswith("".join(stream(byte_level, text)))
    assert "".join(stream(byte_level, text)) == decoded or "\ufffd" in decoded
    assert "".join(stream(sentencepiece, text)) == " " + text


@pytest.mark.parametrize("text", ["P", "<s>P"])
def test_exactly_one_bos(sentencepiece, text):
    assert sentencepiece.encode(text, add_special_tokens=True, limit=99).count(1) == 1


def test_offsets_skip_what_the_text_lacks(sentencepiece):
    ids = sentencepiece.encode("P é", add_special_tokens=True, limit=99)
    assert [sentencepiece.label(id) for id in ids] == [
        "<s>",
        " P",
        " ",
        r"bytes:\xc3",
        r"bytes:\xa9",
    ]
    assert sentencepiece.offsets(ids, "P é") == [0, 0, 1, 2, 3]


def test_a_huge_text_is_refused_from_its_first_part(byte_level):
    with pytest.raises(RequestError, match=r"more than \d{5} tokens.* 4096 tokens"):
        byte_level.encode("word " * 1_000_000, add_special_tokens=False, limit=4096)


def test_a_missing_tokenizer_is_named(tmp_path):
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        Tokenizer(tmp_path)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.text("ab", max_size=3)),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_no_part_of_a_stop_string_is_passed_on(pieces, stops):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, ending))]
            break
    scanner, passed = MarkerScanner(stops), ""
    for piece in pieces:
        safe, marker, _ = scanner.scan(piece)
        passed += safe
        if marker:
            break
    assert passed + scanner.held == expected
