"""The tower of any other image-to-text model: its own `forward`, up to its language model."""

from typing import Any

import torch
from torch import Tensor

from aserve.core.errors import StartupError
from aserve.vision.tower import Inputs, State, Tower

_ADDED = "deepstack_visual_embeds", "visual_pos_masks"  # Qwen3-VL's names


class _Reached(Exception):
    """Leaves the model's `forward` with what its language model was called with."""


class WholeTower(Tower):
    """It encodes an image in one step, with no graph.

    That is right only for a model that does no more than put the image's embeddings in place of
    some tokens'. So one image is tried at start-up, to see what the language model is given.
    """

    width, patches_per_token, graphable = 1024, 4, False  # the sizes are typical ones

    def _adopt(self, model: Any) -> None:
        self.layers = [None]
        width = model.get_input_embeddings().weight.shape[1]

        def embed(ids: Tensor) -> Tensor:
            return torch.ones(*ids.shape, width, dtype=self.dtype, device=self.device)

        def stop(*arguments: Any, **settings: Any) -> None:
            raise _Reached(settings)

        model.get_input_embeddings().forward, model.get_decoder().forward = embed, stop
        try:
            with torch.no_grad():
                self._check(self.read(self.support.smallest))
        except Exception as error:  # a model that is run in this way may raise anything
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise StartupError(
                f"The model type {self.support.model_type} is not supported: {reason}."
            ) from None

    def begin(self, inputs: Inputs) -> State:
        (places,) = torch.nonzero(inputs["input_ids"][0] == self.support.token_id, as_tuple=True)
        given = self._call(inputs)
        first = given["inputs_embeds"][0, places.to(self.device)]
        return [torch.cat([first, *(given.get(_ADDED[0]) or ())], 1)[None]]

    def layer(self, index: int, state: State) -> Tensor:
        return state[0]

    def finish(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        return hidden[0]

    def _call(self, inputs: Inputs) -> dict[str, Any]:
        placed = {
            name: each.to(self.device, self.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }
        try:
            self.model(**placed, use_cache=False)
        except _Reached as reached:
            return dict(reached.args[0])
        raise ValueError("it never calls its language model")

    def _check(self, inputs: Inputs) -> None:
        given, ids = self._call(inputs), inputs["input_ids"][0]
        if (embeddings := given.pop("inputs_embeds", None)) is None:
            raise ValueError("it gives its language model no embeddings")
        if not torch.equal((embeddings[0] != 1).any(1).cpu(), ids == self.support.token_id):
            raise ValueError("its images change other embeddings than those of the image token")
        positions = given.pop("position_ids", None)
        usual = positions is None or positions.flatten().tolist() == [*range(len(ids))]
        if not usual and not self.support.rotary_axes:
            raise ValueError("it gives images positions of their own")
        for mask in _tensors(given.pop("attention_mask", None)):
            visible = mask if mask.dtype == torch.bool else mask == 0
            if mask.ndim == 4 and visible.triu(1).any():
                raise ValueError("its attention is not causal")
        for name, value in given.items():
            known = name in inputs or (self.support.added_layers and name in _ADDED)
            if _tensors(value) and not known:
                raise ValueError(f"its language model also takes {name}")


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
        return [tensor for each in members for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []
