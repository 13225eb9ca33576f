"""Recognize a pooling model, and read what its sentence-transformers files say."""

import json
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from aserve.core.errors import StartupError
from aserve.core.model_config import ModelConfig, reading_config
from aserve.core.pooling import Activation, Dense, Mode, Normalize, PoolingConfig
from aserve.core.rope_config import PositionSettings, Size
from aserve.core.safetensors_files import SINGLE_FILE, first_stored_dtype

MODULES_FILE = "modules.json"
ENCODERS = "bert", "roberta", "xlm-roberta", "mpnet", "modernbert"
DECODERS = "llama", "mistral", "qwen2", "qwen3"

_GENERATORS = "ForCausalLM", "LMHeadModel"
_OLD_MODES: dict[str, Mode] = {  # in the order in which their results are concatenated
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_TEXT_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
# Read below, or without effect on the result.
_TEXT_KEYS = "max_seq_length", "do_lower_case", "module_output_name", "unpad_inputs"
_TEXT_TASKS = {"embed": "feature-extraction", "rerank": "sequence-classification"}
_TEXT_OUTPUTS = {"embed": "last_hidden_state", "rerank": "logits"}


class PoolingModel(NamedTuple):
    config: ModelConfig  # its `context_length` is the input length that the makers chose
    pooling: PoolingConfig


class _Module(Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """Releases of sentence-transformers keep the same class in different modules."""
        own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if own else self.type


class _Sizes(Struct):
    hidden_size: Size
    max_position_embeddings: Size
    pad_token_id: int | None = 1


def read_pooling_model(folder: Path) -> PoolingModel | None:
    """None for any other model. Raises `StartupError` for a setting that is not followed."""
    path = folder / "config.json"
    with reading_config(path):
        written, modules = _read(path), _list_modules(folder)
        if not any(each.kind == "Pooling" for each in modules) and not _is_encoder(written):
            return None
        _check_architecture(written)
        positions = _count_positions(written)
        plain = [each.kind for each in modules] in ([], ["Transformer"])
        if plain and _has_head(written, "ForSequenceClassification"):
            pooling = _cross_encoder(folder, written, positions)
        else:
            pooling = _embedder(folder, written, modules, positions)
        length, lowercase = _read_text_settings(folder, pooling.task)
        derived = {
            "context_length": int(min(length or positions, positions)),
            "dtype": written.get("dtype") or written.get("torch_dtype") or "float32",
            "quantization": None,
            "experts": 0,
            "path": str(path),
            "json": json.dumps(written),
        }
        config = msgspec.convert(written | derived, ModelConfig, strict=False)
    return PoolingModel(config, replace(pooling, lowercase=lowercase))


def cannot_generate(folder: Path) -> bool:
    """Whether it is an encoder, or a decoder that was saved without its head."""
    headless = first_stored_dtype(folder, lambda name: name == "embed_tokens.weight")
    return headless is not None or _is_encoder(_read(folder / "config.json"))


def module_files(folder: Path) -> list[str]:
    """The files in subfolders that `modules.json` calls for."""
    needs = {"Pooling": ["config.json"], "Dense": ["config.json", SINGLE_FILE]}
    modules = _list_modules(folder)
    return [f"{each.path}/{name}" for each in modules for name in needs.get(each.kind, ())]


def _read(path: Path, *, required: bool = False) -> dict[str, Any]:
    with reading_config(path):
        if not required and not path.exists():
            return {}
        return msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])


def _list_modules(folder: Path) -> list[_Module]:
    if not (path := folder / MODULES_FILE).exists():
        return []
    with reading_config(path):
        modules = msgspec.json.decode(path.read_bytes(), type=list[_Module])
        for each in modules:
            if Path(each.path).is_absolute() or ".." in Path(each.path).parts:
                raise ValueError(f"the path {each.path} leaves the model's folder")
    return modules


def _has_head(written: dict[str, Any], *endings: str) -> bool:
    return any(str(name).endswith(endings) for name in written.get("architectures") or ())


def _is_encoder(written: dict[str, Any]) -> bool:
    generates = written.get("is_decoder") or _has_head(written, *_GENERATORS)
    return written.get("model_type") in ENCODERS and not generates


def _check_architecture(written: dict[str, Any]) -> None:
    if (kind := written.get("model_type")) not in ENCODERS + DECODERS:
        raise StartupError(
            f"The architecture {kind} is not supported for embeddings. Choose a model of type "
            f"{', '.join(ENCODERS + DECODERS)}."
        )
    if any(name.startswith("AutoModel") for name in written.get("auto_map") or ()):
        raise ValueError("its auto_map names code of the model's own, which is never run")
    for key in "quantization_config", "compression_config", "is_decoder":
        if written.get(key):
            raise ValueError(f"{key} is not supported in a model that embeds or reranks")
    if kind in DECODERS and written.get("is_causal") is False:
        raise ValueError("is_causal is false, which is not supported in a decoder")


def _count_positions(written: dict[str, Any]) -> int:
    if (kind := written["model_type"]) in DECODERS:
        scaling = {"rope_scaling": written.get("rope_scaling") or None}
        return msgspec.convert(written | scaling, PositionSettings, strict=False).context_length
    sizes = msgspec.convert(written, _Sizes)
    # These families number positions from just after the padding token's id.
    padding = sizes.pad_token_id or 0
    unused = {"roberta": padding + 1, "xlm-roberta": padding + 1, "mpnet": 2}.get(kind, 0)
    return sizes.max_position_embeddings - unused


def _cross_encoder(folder: Path, written: dict[str, Any], positions: int) -> PoolingConfig:
    if (labels := written.get("num_labels") or len(written.get("id2label") or ()) or 2) != 1:
        raise ValueError(f"it has {labels} labels, and a reranker has one")
    settings = _read(path := folder / "config_sentence_transformers.json")
    with reading_config(path):
        if _default_prompt(settings):
            raise ValueError("default_prompt_name is not supported for a cross-encoder")
    activation = (
        settings.get("activation_fn")
        or dict(written.get("sentence_transformers") or {}).get("activation_fn")
        or written.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    return PoolingConfig(
        task="rerank", positions=positions, width=1, activation=_activation(activation)
    )


def _embedder(
    folder: Path, written: dict[str, Any], modules: list[_Module], positions: int
) -> PoolingConfig:
    hidden = msgspec.convert(written, _Sizes).hidden_size
    plain = PoolingConfig(task="embed", positions=positions, width=hidden, modes=("mean",))
    if not modules:
        names = written.get("architectures")
        if names and not _has_head(written, "Model", "ForMaskedLM", "ForPreTraining"):
            raise ValueError(f"the architecture {names[0]} neither embeds nor reranks")
        return replace(plain, assumed=True)
    with reading_config(folder / MODULES_FILE):
        for index, module in enumerate(modules):
            allowed = [("Transformer",), ("Pooling",), ("Dense", "Normalize")][min(index, 2)]
            if module.kind not in allowed:
                raise ValueError(f"the module {module.kind} is not supported at index {index}")
        if len(modules) < 2 or Path(modules[0].path) != Path():
            raise ValueError("it must list a Transformer in this folder, and then a Pooling")
    with reading_config(path := folder / modules[1].path / "config.json"):
        settings = _read(path, required=True)
        modes = _modes(settings)
    width, later = hidden * len(modes), list[Dense | Normalize]()
    for module in modules[2:]:
        later.append(last := _later_module(folder, module, width))
        width = last.outputs if isinstance(last, Dense) else width
    with reading_config(path := folder / "config_sentence_transformers.json"):
        whole = _read(path)
        return replace(
            plain,
            width=min(width, msgspec.convert(whole.get("truncate_dim") or width, Size)),
            modes=modes,
            modules=tuple(later),
            prompt=_default_prompt(whole),
            pools_prompt=bool(settings.get("include_prompt", True)),
        )


def _modes(settings: dict[str, Any]) -> tuple[Mode, ...]:
    switched = [mode for key, mode in _OLD_MODES.items() if settings.get(f"pooling_mode_{key}")]
    named = settings.get("pooling_mode") or switched or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    if unknown := [mode for mode in modes if mode not in get_args(Mode)]:
        raise ValueError(f"the pooling_mode {unknown[0]} is not supported")
    return cast(tuple[Mode, ...], modes)


def _later_module(folder: Path, module: _Module, width: int) -> Dense | Normalize:
    with reading_config(path := folder / module.path / "config.json"):
        settings = _read(path, required=module.kind == "Dense")
        for key in "module_input_name", "module_output_name":
            if settings.get(key) not in (None, "sentence_embedding"):
                raise ValueError(f"the {key} {settings[key]} is not supported")
        if module.kind == "Normalize":
            return Normalize()
        if settings.get("use_residual"):
            raise ValueError("use_residual is not supported")
        return Dense(
            path=module.path,
            inputs=width,
            outputs=msgspec.convert(settings.get("out_features"), Size),
            bias=bool(settings.get("bias", True)),
            activation=_activation(settings.get("activation_function", "torch.nn.Tanh")),
        )


def _activation(path: object) -> Activation:
    name = str(path).rpartition(".")[2]
    if not str(path).startswith("torch.nn.") or name not in get_args(Activation):
        raise ValueError(f"the activation {path} is not supported")
    return cast(Activation, name)


def _default_prompt(settings: dict[str, Any]) -> str:
    prompts = msgspec.convert(settings.get("prompts") or {}, dict[str, str | None])
    if (name := settings.get("default_prompt_name")) is not None and name not in prompts:
        raise ValueError(f"the default_prompt_name {name} is not among its prompts")
    return prompts.get(str(name)) or ""


def _read_text_settings(folder: Path, task: str) -> tuple[float | None, bool]:
    """The most tokens in an input if the files name that, and whether texts are lowercased."""
    paths = [folder / name for name in _TEXT_FILES]
    with reading_config(path := next(filter(Path.exists, paths), paths[0])):
        settings = _read(path)
        usual = {
            "transformer_task": _TEXT_TASKS[task],
            "modality_config": {
                "text": {"method": "forward", "method_output_name": _TEXT_OUTPUTS[task]}
            },
        }
        for key, value in settings.items():
            if value and key not in _TEXT_KEYS and value != usual.get(key):
                raise ValueError(f"{key} is {json.dumps(value)}, which is not supported")
        fallback = _read(folder / "tokenizer_config.json").get("model_max_length")
        length = settings.get("max_seq_length") or fallback
        return length and float(length), bool(settings.get("do_lower_case"))
