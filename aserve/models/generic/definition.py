"""A transformers model with no weights, and the modules in it that aserve can take over."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from aserve.core.errors import StartupError
from aserve.models.generic.config import read_config

SERVING = "aserve"  # transformers builds no attention masks for a name that has no mask function


def attend_by_module(module: Any, *arguments: Any, **settings: Any) -> tuple[Tensor, None]:
    """Some models do not pass keyword arguments down, so the module holds what is to be called."""
    return module.aserve_attention(*arguments, **settings), None


AttentionInterface.register(SERVING, attend_by_module)


class Definition:
    """Weights are on the meta device. Buffers that follow from the config are on the CPU."""

    def __init__(self, text: str, dtype: torch.dtype = torch.float32) -> None:
        self.config = read_config(text)
        with torch.device("meta"):
            self.model: Any = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                self.config,
                dtype=dtype,
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=False,
            ).eval()
        self.modules: dict[str, Any] = dict(self.model.named_modules())
        self.stored: dict[str, Tensor] = self.model.state_dict()
        self.buffers = [name for name, _ in self.model.named_buffers() if name not in self.stored]
        for name in self.buffers:
            self.put(name, torch.zeros_like(self.model.get_buffer(name), device="cpu"))
        for parameter in self.model.parameters():  # so that only the buffers are computed
            parameter._is_hf_initialized = True
        self.model.initialize_weights()
        lists = [name for name, each in self.modules.items() if isinstance(each, nn.ModuleList)]
        planned = self.config.base_model_pp_plan or ()
        lists = [name for name in lists if name.partition(".")[2] in planned] or lists
        self.layers_name = max(lists, key=lambda name: _size(self.modules[name]))
        self.layers: list[Any] = [*self.modules[self.layers_name]]
        self.embedding_name = self._name_of(self.model.get_input_embeddings())
        self.head_name = self._name_of(self.model.get_output_embeddings())
        if not isinstance(self.modules.get(self.embedding_name), nn.Embedding):
            raise ValueError("it does not begin with one table of embeddings")
        if self.head_name not in self.linears():
            raise ValueError("its LM head is not a plain linear")

    def linears(self) -> dict[str, tuple[int, int]]:
        """The input and output sizes of each plain linear, by its name."""
        sizes = {}
        for name, module in self.modules.items():
            if isinstance(module, nn.Linear) and _is_plain_linear(type(module).forward):
                sizes[name] = module.in_features, module.out_features
            elif type(module).forward is Conv1D.forward:
                sizes[name] = module.nx, module.nf
        return sizes

    def experts(self) -> list[str]:
        """The modules that follow transformers' interface for a stack of experts."""
        return [name for name, each in self.modules.items() if hasattr(each, "is_concatenated")]

    def tp_style(self, name: str) -> str | None:
        """What the model's `tp_plan` says of a module."""
        style = (self.model._tp_plan or {}).get(re.sub(r"\.\d+\.", ".*.", name))
        return None if style is None else str(style)

    def put(self, name: str, tensor: Tensor) -> None:
        """Set a parameter or a buffer."""
        owner, _, own = name.rpartition(".")
        module = self.model.get_submodule(owner)
        (module._parameters if own in module._parameters else module._buffers)[own] = tensor

    def withhold(self, name: str, device: torch.device) -> None:
        """Leave a tensor's shape, dtype and device, which models read, and make any use show."""
        tensor = self.stored[name]
        value = torch.nan if tensor.is_floating_point() else 0
        self.put(name, tensor.new_full((), value, device=device).expand(tensor.shape))

    def attend_with(self, implementation: str, function: Callable[..., Tensor]) -> None:
        for module in self.modules.values():
            module.aserve_attention = function
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = implementation

    def skip_host_reads(self) -> None:
        """Those that cannot change a result: a warning's, and two scalings' within the context."""
        for module in self.modules.values():
            module.warn_if_padding_and_no_attention_mask = lambda *_, **__: None
            if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                module.rope_type = "default"

    def _name_of(self, module: object) -> str:
        return next((name for name, each in self.modules.items() if each is module), "")


@contextmanager
def refusing(model_type: str) -> Iterator[None]:
    """A definition that is run in a way that it does not allow may raise anything."""
    try:
        yield
    except (StartupError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        if type(error) is not ValueError:
            reason = f"its definition fails with {type(error).__name__}: {reason}"
        raise StartupError(f"The model type {model_type} is not supported: {reason}.") from None


@cache
def _is_plain_linear(forward: Callable[..., Tensor]) -> bool:
    """By its results. A subclass that needs more than a weight and a bias is not."""
    x, weight, bias = torch.linspace(-50, 50, 27).sin().view(3, 3, 3) * 50
    try:
        result = forward(SimpleNamespace(weight=weight, bias=bias[0]), x)
        return torch.allclose(result, x @ weight.T + bias[0], atol=0.01)
    except Exception:
        return False


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
