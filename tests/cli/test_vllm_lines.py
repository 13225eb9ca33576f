"""Public `vllm serve` command lines, on small real models. All run with ASERVE_TEST_SLOW=1."""

import base64
import json
import os
import re
import shlex
import shutil
import ssl
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from aserve.cli.flags import read_flags
from aserve.cli.main import parse
from aserve.core.errors import StartupError
from aserve.core.options import Options
from aserve.core.overrides import find_model
from aserve.server.options import ServerOptions
from tests.checkpoints import TEMPLATE
from tests.cli.certificates import write_certificate
from tests.cli.processes import serving
from tests.text.folders import edit, write_folder

TEXT = Path(__file__).with_name("vllm_lines.txt").read_text()
LINES = dict(enumerate(re.findall(r"^(\w+): (.*)", TEXT, re.M), 1))
REFUSED = {14: "cannot be made a reranker", 30: "--quantization bitsandbytes is not supported"}
QUICK = 17, 19  # TLS; and half, a name and a key on a hybrid
SLOW = pytest.mark.skipif(not os.environ.get("ASERVE_TEST_SLOW"), reason="set ASERVE_TEST_SLOW=1")


def words_of(line, folder):
    """With a file for each placeholder, and no parallel size above two."""
    line = re.sub(r"((?:parallel.size|-tp|-dp)[ =])[3-9]", r"\g<1>2", line)
    (folder / "CONFIG").write_text("max-model-len: 2k\nenable_prefix_caching: false\n")
    (folder / "TEMPLATE").write_text(TEMPLATE)
    for path, name in zip(write_certificate(folder, "own"), ["CERT", "CERT_KEY"], strict=True):
        path.rename(folder / name)
    return shlex.split(
        re.sub(r"\b(CONFIG|TEMPLATE|CERT|CERT_KEY|ADAPTER)\b", rf"{folder}/\1", line)
    )


@pytest.mark.parametrize("number", LINES)
def test_a_line_is_understood_or_refused_for_a_feature(tmp_path, number):
    def understand():
        arguments = parse(["serve", str(tmp_path), *words_of(LINES[number][1], tmp_path)])
        read_flags(arguments, ServerOptions)
        return find_model(arguments.model, read_flags(arguments, Options)).config

    write_folder(tmp_path)
    if number in REFUSED:
        with pytest.raises(StartupError, match=REFUSED[number]):
            understand()
    else:
        assert understand().context_length == (131072 if "yarn" in LINES[number][1] else 1024)


def build_model(kind, line, checkpoint, folder):
    from tests.drafters.oracles import deepseek_mtp
    from tests.lora.adapters import write_adapter
    from tests.models.int4_files import write_int4
    from tests.pooling import checkpoints as pooling
    from tests.vision import checkpoints as vision

    model = folder / "model"
    (scratch := folder / "scratch").mkdir()
    wide = dict(hidden_size=128, intermediate_size=256, head_dim=32) if "awq" in line else {}
    if kind == "embedding":
        pooling.write_model(model, "qwen3", max_position_embeddings=4096)
        pooling.write_modules(model, {"pooling_mode": "lasttoken"})
        return model
    if kind == "vision":
        vision.write_checkpoint(model, "llava" if wide else "qwen3_5", **wide)
    elif "mtp" in line:
        shutil.copytree(deepseek_mtp(checkpoint, scratch, family="glm4_moe").target, model)
    else:
        hybrid = "qwen3_5_moe_text" if "expert-parallel" in line else "nemotron_h"
        family = dict(dense="qwen3", moe="mixtral", hybrid=hybrid)[kind]
        shutil.copytree(checkpoint(family, **wide), model)
    if "ADAPTER" in line:
        write_adapter(model, folder / "ADAPTER", r=8)
    if wide:
        for path in write_int4(model, scratch, "awq")[0].iterdir():
            shutil.copy(path, model)
    config = json.loads((model / "config.json").read_text())
    longer = {"max_position_embeddings": 32768 if "yarn" in line else 262144}
    nested = {"text_config": config["text_config"] | longer} if kind == "vision" else longer
    edit(model / "config.json", **nested)
    return model


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=() if n in QUICK else SLOW) for n in LINES if n not in REFUSED]
)
def test_a_line_serves_a_request(checkpoint, tmp_path, number):
    kind, line = LINES[number]
    words = words_of(line, tmp_path)
    content = "Hello"
    if kind == "vision":
        from tests.vision.checkpoints import picture, saved

        data = base64.b64encode(saved(picture(0), "PNG")).decode()
        content = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}]
    with serving(build_model(kind, line, checkpoint, tmp_path), *words) as server:

        def ask(path, **body):
            data = json.dumps(body).encode() if body else None
            request = Request(server.url + path, data, {"Authorization": "Bearer KEY"})
            trusting = ssl.create_default_context(cafile=tmp_path / "CERT")
            with urlopen(request, timeout=60, context=trusting) as reply:
                return json.load(reply)

        assert server.url.startswith("https") == ("CERT" in line)
        name = ask("/v1/models")["data"][-1]["id"]
        assert name == server.args[4] or name in line
        if kind == "embedding":
            assert ask("/v1/embeddings", model=name, input="Hello")["data"][0]["embedding"]
        else:
            chat = dict(messages=[{"role": "user", "content": content}], ignore_eos=True)
            reply = ask("/v1/chat/completions", model=name, max_tokens=4, **chat)
            assert reply["usage"]["completion_tokens"] == 4
        server.terminate()
        assert server.wait(60) == 0
