"""Decoding in pieces gives what decoding at once does, wherever the pieces are cut."""

import json
import random

import msgspec
import pytest

from aserve.server import large_json

SCALARS = [None, True, 0, -12, 1.5e-7, 10**18, "", "a,b", '"]}', "\\", '\\"', "é🦜", "[" * 40]
KEYS = ["a", "b", "", ",", '"', "k" * 30]


def value(chance, depth=0):
    kind = chance.randrange(3) if depth < 4 else 0
    members = [value(chance, depth + 1) for _ in range(chance.randrange(6) if kind else 0)]
    return [chance.choice(SCALARS), members, {chance.choice(KEYS): m for m in members}][kind]


def outcome(decode, data):
    try:
        return repr(decode(data))
    except ValueError:
        return "refused"


@pytest.mark.parametrize("piece", [2, 7, 32, 1000])
def test_documents_whole_and_damaged(monkeypatch, piece):
    monkeypatch.setattr(large_json, "PIECE_BYTES", piece)
    chance, refused = random.Random(piece), 0
    for _ in range(1000):
        layout = dict(indent=chance.choice([None, 3]), ensure_ascii=chance.random() < 0.5)
        data = bytearray(json.dumps(value(chance), **layout).encode())
        if chance.random() < 0.6:
            at = chance.randrange(len(data))
            data[at : at + chance.randrange(3)] = chance.choices(
                b'[]{}",:\\ 1', k=chance.randrange(2)
            )
        expected = outcome(msgspec.json.decode, bytes(data))
        assert outcome(large_json.decode_in_pieces, bytes(data)) == expected, data
        dropping = outcome(lambda data: large_json.decode_in_pieces(data, ()), bytes(data))
        assert (dropping == "refused") == (expected == "refused"), data
        refused += expected == "refused"
    assert 200 < refused < 600


def test_no_call_decodes_more_than_a_piece_and_unknown_keys_are_dropped(monkeypatch):
    sizes = []
    monkeypatch.setattr(
        large_json, "decode", lambda data: sizes.append(len(data)) or msgspec.json.decode(data)
    )
    kept = {
        "prompt": [list(range(50_000)), [1]],
        "nested": {"a": {str(n): n for n in range(30_000)}},
    }
    dropped = {"unknown": [kept, kept]}
    data = json.dumps({f"key{n}": n for n in range(50_000)} | dropped | kept).encode()
    assert large_json.decode_in_pieces(data, kept.keys()) == kept
    assert max(sizes) <= large_json.PIECE_BYTES + 2
