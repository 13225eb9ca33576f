import json
import os
import subprocess
import sys

import pytest

from aserve.core.checkpoint import fetch_checkpoint, read_settings
from aserve.core.errors import StartupError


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
