import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from aserve.core.checkpoint import fetch_checkpoint, read_settings
from aserve.core.errors import StartupError
from tests.checkpoints import SMALL


def fetch_offline(model, cache, weights=True):
    """In a process of its own, since the hub's client reads its settings on import."""
    call = f"fetch_checkpoint({model!r}, weights={weights})"
    code = f"from aserve.core.checkpoint import *; print({call})"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache)}
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=60
    )


def test_a_cached_model_needs_no_network_and_another_says_what_to_check(tmp_path):
    repository = tmp_path / "models--owner--name"
    folder = repository / "snapshots" / ("a" * 40)
    folder.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (folder / name).write_text("{}")
    assert fetch_offline("owner/name", tmp_path).stdout.strip() == str(folder)
    (folder / "model.safetensors").unlink()
    assert fetch_offline("owner/name", tmp_path, weights=False).stdout.strip() == str(folder)
    assert "Check the name and the network" in fetch_offline("owner/other", tmp_path).stderr


@pytest.mark.parametrize("name", ["", "./absent", "a/b/c", __file__])
def test_what_is_no_folder(name):
    with pytest.raises(StartupError, match="folder"):
        fetch_checkpoint(name)


@pytest.mark.parametrize("name", ["my model", "C:\\models\\a", "a/"])
def test_what_is_no_name_on_the_hub(name):
    with pytest.raises(StartupError, match="no folder"):
        fetch_checkpoint(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "settings.json"
    path.write_text(json.dumps({"a": "é"}, ensure_ascii=False), encoding)
    assert read_settings(path) == {"a": "é"}
    path.write_text('{"a": 1,}', encoding)
    with pytest.raises(StartupError, match=r"settings\.json.*line 1"):
        read_settings(path)


class Hub(BaseHTTPRequestHandler):
    """One model, whose branch moves on to another commit as soon as it has been looked up."""

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        headers = {}
        if "/resolve/" in path:
            revision, name = path.partition("/resolve/")[2].split("/", 1)
            hub.fetched.append((revision, name))
            body = hub.files[name].encode()
            headers = {"X-Repo-Commit": revision, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(text), "oid": "0" * 40}
                for name, text in hub.files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            commit = FIRST if FIRST in path else hub.branch
            hub.branch = "b" * 40
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": "owner/name", "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


FIRST = "a" * 40
SHARDED = {
    "config.json": json.dumps(SMALL | {"model_type": "llama"}),
    "tokenizer.json": "{ }",
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "shard.safetensors"}}),
    "shard.safetensors": "shard",
    "additional_chat_templates/tool_use.jinja": "tools",
}


def fetch_from_hub(files, cache, model_impl="auto", first=""):
    """What the program printed, and each file that it asked for with its revision."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files, hub.fetched, hub.branch = files | {"original/params.json": "[]"}, [], FIRST
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(cache)}
        call = f"fetch_checkpoint('owner/name', model_impl={model_impl!r})"
        code = f"from aserve.core.checkpoint import *; print({call})"
        done = subprocess.run(
            [sys.executable, "-c", first + code],
            env=settings | {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.getcwd()},
            capture_output=True,
            text=True,
            timeout=60,
        )
        hub.shutdown()
        return done, set(hub.fetched)


def test_a_download_is_of_one_commit_and_has_every_template(tmp_path):
    done, fetched = fetch_from_hub(SHARDED, tmp_path)
    assert fetched == {(FIRST, name) for name in SHARDED}, done.stderr
    assert all((Path(done.stdout.strip()) / name).exists() for name in SHARDED)


def test_a_download_writes_no_text_into_a_log_in_json(tmp_path):
    first = "from aserve.core.logs import configure_logs; configure_logs(None, 'json'); "
    done, fetched = fetch_from_hub(SHARDED, tmp_path, first=first)  # which lacks model.safetensors
    assert (len(fetched), done.stderr) == (len(SHARDED), "")


def test_a_pooling_model_comes_with_its_modules_even_if_its_weights_are_cached(tmp_path):
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    listed = [{"path": path, "type": f"sentence_transformers.{kinds[path]}"} for path in kinds]
    config = SMALL | {"model_type": "bert", "max_position_embeddings": 64}
    plain = {"config.json": json.dumps(config), "tokenizer.json": "{ }", "model.safetensors": "w"}
    modules = {
        "modules.json": json.dumps(listed),
        "1_Pooling/config.json": "{}",
        "2_Dense/config.json": json.dumps({"out_features": 8}),
        "2_Dense/model.safetensors": "dense",
    }
    done, _ = fetch_from_hub(plain | modules, tmp_path)
    folder = Path(done.stdout.strip())
    for name in modules:
        (folder / name).unlink()
    done, _ = fetch_from_hub(plain | modules, tmp_path)
    assert all((folder / name).exists() for name in modules), done.stderr


def test_an_index_left_beside_a_whole_file_is_not_followed(tmp_path):
    _, fetched = fetch_from_hub(SHARDED | {"model.safetensors": "whole"}, tmp_path)
    assert {name for _, name in fetched if name.endswith("tensors")} == {"model.safetensors"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer.json": None}, "owner/name has no tokenizer.json"),
        (
            {"config.json": json.dumps(SMALL | {"model_type": "llama", "hidden_act": "gelu"})},
            "gelu",
        ),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights_come(tmp_path, changes, message):
    files = {name: text for name, text in (SHARDED | changes).items() if text}
    done, fetched = fetch_from_hub(files, tmp_path)
    assert message in done.stderr
    assert (FIRST, "config.json") in fetched and (FIRST, "shard.safetensors") not in fetched


@pytest.mark.skipif(not os.environ.get("ASERVE_TEST_SLOW"), reason="set ASERVE_TEST_SLOW=1")
def test_what_only_transformers_can_run_is_fetched_if_it_is_asked_to(tmp_path):
    config = json.dumps(SMALL | {"model_type": "llama", "hidden_act": "gelu"})
    done, fetched = fetch_from_hub(SHARDED | {"config.json": config}, tmp_path, "transformers")
    assert (FIRST, "shard.safetensors") in fetched, done.stderr
