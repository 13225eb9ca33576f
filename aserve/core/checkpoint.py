"""Find a checkpoint on disk, or fetch it from the Hugging Face hub."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from aserve.core.errors import StartupError
from aserve.core.logs import logs_json
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.core.plan_query import PlanQuery, ask_for_plan
from aserve.core.pooling_files import (
    MODULES_FILE,
    cannot_generate,
    module_files,
    read_pooling_model,
)

_DESCRIPTIONS = ["*.json", "*.jinja"]
_TEMPLATES = "additional_chat_templates/*.jinja"
PICKLED_FILE = "pytorch_model.bin"
_UNSHARDED = "model.safetensors"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def fetch_checkpoint(
    model: str,
    *,
    weights: bool = True,
    model_impl: str = "auto",
    revision: str | None = None,
    vet: bool = True,
) -> Path:
    """The model's folder. If the hub's cache has all that is asked for, no network is used.

    With `vet`, a model that could not be served is refused before its weights are fetched.
    """
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path.resolve()
    if path.is_file():
        raise StartupError(f"{model} is a file. Name the folder that holds config.json.")
    if not _HUB_NAME.fullmatch(model):
        raise StartupError(f"There is no folder {model!r}. Name a folder or a model on the hub.")
    return _cached(model, weights, revision) or _download(model, weights, model_impl, revision, vet)


def needs_download(model: str, revision: str | None) -> bool:
    on_hub = _HUB_NAME.fullmatch(model) and not Path(model).exists()
    return bool(on_hub) and not _cached(model, True, revision)


def fetch_draft_head(model: str) -> Path:
    """The folder of a drafter that is no language model. EAGLE-3's authors publish pickles."""
    folder = fetch_checkpoint(model, weights=False)

    def whole() -> bool:
        choices = _weight_files(folder), [PICKLED_FILE]
        return any(all((folder / name).exists() for name in names) for names in choices)

    if not whole() and not Path(model).expanduser().is_dir():
        from huggingface_hub import snapshot_download

        with _fetching(model):
            _download_weights(model, folder)
            if not whole():
                snapshot_download(model, revision=folder.name, allow_patterns=[PICKLED_FILE])
    return folder


def fetch_files(name: str, files: list[str], revision: str | None = None) -> Path:
    """A folder, or else those of these files that a repository on the hub has."""
    if name and (path := Path(name).expanduser()).is_dir():
        return path.resolve()
    if not _HUB_NAME.fullmatch(name) or path.exists():
        raise StartupError(f"There is no folder {name!r}.")
    from huggingface_hub import snapshot_download

    with _fetching(name):
        return Path(snapshot_download(name, revision=revision, allow_patterns=files))


def read_settings(path: Path) -> dict[str, Any]:
    """The object in one of a checkpoint's JSON files. A file that is absent sets nothing."""
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be used: {error}") from None
    if not isinstance(settings, dict):
        raise StartupError(f"{path} cannot be used: it must hold a JSON object.")
    return settings


def require_tokenizer(folder: Path, model: str) -> Path:
    if not (path := folder / "tokenizer.json").exists():
        raise StartupError(
            f"{model} has no tokenizer.json. Write one into a folder of the model with "
            "transformers: AutoTokenizer.from_pretrained(model).save_pretrained(folder)."
        )
    return path


def _weight_files(folder: Path) -> list[str]:
    """As in transformers, a whole file comes before an index, which may be left from before."""
    if (folder / _UNSHARDED).exists():
        return [_UNSHARDED]
    index = read_settings(folder / "model.safetensors.index.json")
    return sorted(set(index.get("weight_map", {}).values())) or [_UNSHARDED]


def _cached(model: str, weights: bool, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    # transformers fills the same cache, without the files that say how a model pools.
    if not (folder / MODULES_FILE).exists() and cannot_generate(folder):
        return None
    needed = ["tokenizer.json", *_weight_files(folder)] if weights else []
    needed += module_files(folder)
    return folder if all((folder / name).exists() for name in needed) else None


def _download(model: str, weights: bool, model_impl: str, revision: str | None, vet: bool) -> Path:
    from huggingface_hub import snapshot_download

    with _fetching(model):
        fetch = partial(snapshot_download, model, revision=revision)
        folder = Path(fetch(allow_patterns=_DESCRIPTIONS, ignore_patterns="*/*"))
        if names := module_files(folder):
            snapshot_download(model, revision=folder.name, allow_patterns=names)
        if weights and not vet:
            _download_weights(model, folder, _TEMPLATES)
        elif weights and read_pooling_model(folder):
            require_tokenizer(folder, model)
            _download_weights(model, folder)
        elif weights:
            config = read_model_config(folder, model_impl)
            require_tokenizer(folder, model)
            ask_for_plan(PlanQuery(config, Options()))
            _download_weights(model, folder, _TEMPLATES)
    return folder


def _download_weights(model: str, folder: Path, *first: str) -> None:
    """The files of `first` come before the weights, which mark a cache as whole."""
    from huggingface_hub import snapshot_download

    # The folder is named for its commit. The branch may move on during a download.
    fetch = partial(snapshot_download, model, revision=folder.name)
    for pattern in *first, _UNSHARDED:
        fetch(allow_patterns=[pattern])
    if not (folder / _UNSHARDED).exists():
        fetch(allow_patterns=_weight_files(folder))


@contextmanager
def _fetching(model: str) -> Iterator[None]:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if logs_json():
        disable_progress_bars()
        logging.getLogger("huggingface_hub").handlers.clear()  # its records reach the root's too
    (hub_logger := logging.getLogger(snapshot_download.__module__)).addFilter(_worth_logging)
    try:
        yield
    except StartupError:
        raise
    except errors.GatedRepoError:
        raise StartupError(
            f"{model} is gated. Accept its licence on the hub, then set HF_TOKEN."
        ) from None
    except Exception as error:  # the hub's client raises its transport's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{model} is not a folder and could not be fetched from the Hugging Face hub. Check "
            f"the name and the network; a private model needs HF_TOKEN. ({reason})"
        ) from None
    finally:
        hub_logger.removeFilter(_worth_logging)


def _worth_logging(record: logging.LogRecord) -> bool:
    """Some files that are asked for are optional, and the hub's client warns of their absence."""
    return not record.getMessage().startswith("No files matched")
