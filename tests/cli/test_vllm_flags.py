"""How `aserve serve` reads a command line that was written for vLLM."""

import json
import logging
import os
import re
import shlex
from pathlib import Path

import pytest

from aserve.cli.flags import read_flags
from aserve.cli.main import parse
from aserve.core.errors import StartupError
from aserve.core.image_options import read_image_limit
from aserve.core.options import Options
from aserve.server.options import ServerOptions
from tests.text.folders import write_folder

VLLM_FLAGS = Path(__file__).with_name("vllm_flags.txt").read_text().partition("\n")[2].split()


def read(line, kind=Options):
    return read_flags(parse(["serve", *shlex.split(line)]), kind)


def settle(folder, line):
    arguments = parse(["serve", str(folder), *shlex.split(line)])
    return arguments.vllm.settle(arguments.model, read_flags(arguments, Options))


def test_every_flag_of_vllm_has_a_verdict():
    vllm = parse(["serve", "m"]).vllm
    for flag in VLLM_FLAGS:
        name = vllm._full_name(flag)
        assert not flag.startswith("--") or name == flag[2:]
        rows = vllm._rows[name]
        assert name in {*vllm._own, "model", "config"} or any(not pattern for pattern, _ in rows)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--max_model_len 32k --max-num-batched-tokens=2K",
            dict(max_model_len=32000, max_num_batched_tokens=2048),
        ),
        ("--max-model-len 25.6k --dtype half", dict(max_model_len=25600, dtype="float16")),
        ("--max-model-len -1 --no-enforce-eager -O3 -cc.cudagraph_mode=FULL", {}),
        ("--tensor-parallel 2 -q fp8 --seed -1", dict(tp=2, quantization="fp8", seed=-1)),
        (
            "--no-enable_prefix_caching --log-level DEBUG",
            dict(enable_prefix_caching=False, log_level="debug"),
        ),
        ("--disable-custom-all-reduce --no-disable-sliding-window", dict(allreduce="nccl")),
        (
            "--kv-cache-dtype fp8_e4m3 --moe-backend cutlass --cpu-offload-gb 0",
            dict(kv_cache_dtype="fp8"),
        ),
        ("--moe-backend triton --distributed-executor-backend mp", dict(moe_backend="triton")),
        (
            "-sc.method ngram --speculative_config.num_speculative_tokens=3",
            dict(speculative="ngram", num_speculative_tokens=3),
        ),
        (
            "--language-model-only --limit-mm-per-prompt.video 0",
            dict(limit_mm_per_prompt='{"video": 0, "image": 0}'),
        ),
        (
            "--limit-mm-per-prompt image=2,video=0",
            dict(limit_mm_per_prompt='{"image": 2, "video": 0}'),
        ),
        ("""--structured-outputs-config '{"backend": "xgrammar"}'""", {}),
        (
            "--enable-chunked-prefill False --enforce-eager true --enable-prefix-caching false",
            dict(enforce_eager=True, enable_prefix_caching=False),
        ),
        ("-sc.method ngram_gpu -sc.enforce_eager true", dict(speculative="ngram")),
    ],
)
def test_spellings(line, expected):
    assert read(f"m {line}") == Options(**expected)


def test_dotted_flags_merge_over_the_whole_object():
    line = """m --hf-overrides.a.b 2k --hf_overrides '{"a": {"b": 1, "c_d": 2}}' --rope-theta 1e6"""
    overrides = json.loads(read(f"{line} --hf-overrides.e+ x,y").hf_overrides)
    assert overrides == {"a": {"b": 2000, "c_d": 2}, "rope_theta": 1e6, "e": ["x", "y"]}


@pytest.mark.parametrize(
    "line",
    [
        "m --api-key a b",
        "--api-key a b m",
        "--api-key a b --model m",
        "--enable-lora m --api-key a b",
    ],
)
def test_the_model_stands_anywhere(line):
    arguments = parse(["serve", *line.split()])
    assert (arguments.model, read_flags(arguments, ServerOptions).keys) == ("m", ["a", "b"])


def test_a_config_file_yields_to_the_command_line(tmp_path):
    (path := tmp_path / "flags.yaml").write_text(
        "\ufeffmodel: a\r\ntensor_parallel_size: 4\nport: 9\nenforce-eager: true\ntokenizer:\n"
        "enable-prefix-caching: false\ntrust-remote-code: false\napi-key: [7, x]\n"
        "allowed-origins: ['http://a']\nspeculative-config: {method: ngram}\n"
    )
    assert parse(["serve", "--config", str(path)]).model == "a"
    assert parse(["serve", "b", f"--config={path}"]).model == "b"
    options = read(f"-tp 2 --no-enforce-eager --config {path}")
    assert options == Options(tp=2, enable_prefix_caching=False, speculative="ngram")
    server = read(f"--config {path}", ServerOptions)
    assert (server.port, server.keys, server.allowed_origins) == (9, ["7", "x"], '["http://a"]')
    faulty = {
        "- a": "must have",
        "a: [": "cannot be read",
        "prot: 1": "--port",
        "api_key:": "empty",
    }
    for text, words in faulty.items():
        path.write_text(text)
        with pytest.raises(StartupError, match=words):
            read(f"m --config {path}")


def test_a_config_files_values_stay_as_written_and_out_of_errors(tmp_path):
    (path := tmp_path / "flags.yaml").write_text(
        "api-key: 0123\nserved-model-name: [3.10, 2025-01-01]\nmax-model-len: 32_768\n"
    )
    server = read(f"m --config {path}", ServerOptions)
    assert (server.keys, server.names("m")) == (["0123"], ["3.10", "2025-01-01"])
    assert read(f"m --config {path}").max_model_len == 32768
    path.write_text("port: 1\napi-key: @secret\n")
    with pytest.raises(StartupError, match="line 2") as caught:
        read(f"m --config {path}")
    assert "secret" not in str(caught.value)


def test_an_image_limit_with_sizes_for_profiling():
    options = read("m --limit-mm-per-prompt.image.count 3 --limit-mm-per-prompt.image.width 512")
    assert read_image_limit(options.limit_mm_per_prompt) == 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (
            "--cpu-offload-gb 4 --middleware a.b",
            "(?s)--cpu-offload-gb 4 is not .* --tp.*--middleware",
        ),
        ("--kv-cache-dtype fp8_e5m2", "fp8_e5m2 is not supported: --kv-cache-dtype fp8"),
        ("--structured-outputs-config.disable_any_whitespace true", "is not supported"),
        ("""--allowed-methods '["GET"]'""", "in a proxy"),
        ("--nnodes 2", "--nnodes 2 is not .*--hosts"),
        ("--model other", "given twice"),
        ("--apikey secret", r"flag --apikey\. Did you mean --api-key\?$"),
        ("--max-model-len --port 1", "--max-model-len takes one value"),
        ("--ssl-keyfile key", "needs --ssl-certfile"),
        ("--ssl-certfile c --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--api-key a ''", "Invalid --api-key"),
    ],
)
def test_refusals_say_what_to_do(line, words):
    with pytest.raises(StartupError, match=words):
        read(f"m {line}", ServerOptions)


def test_each_flag_that_is_not_needed_gets_one_line(caplog, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    caplog.set_level(logging.INFO, "aserve")
    settle("m", "--swap-space 4 --trust_remote_code --dtype half --hf-token secret")
    named = [re.fullmatch(r"(\S+) is not needed: .{20,}\.", each)[1] for each in caplog.messages]
    assert named == ["--swap-space", "--trust-remote-code"] and os.environ["HF_TOKEN"] == "secret"


def test_vllms_variables_are_named_without_their_values(caplog, monkeypatch):
    for name in "BATCH_INVARIANT", "API_KEY", "SERVICE_HOST", "ROUTER_PORT_80_TCP":
        monkeypatch.setenv(f"VLLM_{name}", "1")
    settle("m", "")
    assert caplog.messages == ["These variables of vLLM have no effect: VLLM_BATCH_INVARIANT."]


def test_flags_are_held_against_the_checkpoint(tmp_path):
    dense = write_folder(tmp_path / "dense")
    moe = write_folder(tmp_path / "moe", model_type="mixtral", num_local_experts=8)
    assert settle(moe, "-dp 2 -tp 2 -ep") == Options(dp=2, tp=2, ep=4)
    assert settle(dense, "-dp 2 -tp 2 -ep --runner generate") == Options(dp=2, tp=2)
    for line, words in ("-q awq_marlin", "not quantized"), ("--runner pooling", "only generate"):
        with pytest.raises(StartupError, match=words):
            settle(dense, line)
