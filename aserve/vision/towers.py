"""The towers that run in CUDA graphs. Their layers are transformers' own.

What comes before and after the layers is written out here wherever transformers' version reads
sizes back from the device, which would make the host wait for every step that is queued.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.vision.attention import take_over_attention
from aserve.vision.config import OMNI
from aserve.vision.tower import Inputs, State, Tower


class Radio(Tower):
    """Nemotron Nano Omni's. Class and register tokens come first, and four patches make a token."""

    def _adopt(self, model: Any) -> None:
        self._stem = model.vision_model.embeddings
        self.layers, self.width = (
            [*model.vision_model.encoder.layer],
            model.config.vision_hidden_size,
        )
        self.patches_per_token = round(1 / model.config.downsample_ratio) ** 2
        take_over_attention(self)

    def begin(self, inputs: Inputs) -> State:
        stem, (rows, columns) = self._stem, inputs["image_grid_hw"][0].tolist()
        # The table of positions is stretched over a square, of which the image takes a corner.
        places = (_coordinates(rows, columns, self.device).flip(1) + 0.5) / max(rows, columns)
        table = stem.position_embedding.view(1, stem.max_rows, stem.max_cols, -1)
        positions = F.grid_sample(
            table.permute(0, 3, 1, 2).float(),
            2 * places[None, None] - 1,
            padding_mode="border",
            align_corners=False,
        )[0, :, 0].T
        patches = stem.patch_projection(inputs["pixel_values"]) + positions.to(self.dtype)
        return [torch.cat([stem.cls_register_token, patches])[None]]

    def layer(self, index: int, state: State) -> Tensor:
        return self.layers[index](state[0])  # type: ignore[no-any-return]

    def finish(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        patches = hidden[:, len(self._stem.cls_register_token) :]
        rows, columns = inputs["image_grid_hw"][0].tolist()
        return self.model.project_vision_features(patches, rows, columns)[0]  # type: ignore[no-any-return]


class Qwen35(Tower):
    """The patches of each token lie together, and attention rotates by row and column."""

    def _adopt(self, model: Any) -> None:
        self._visual = visual = model.model.visual
        self.layers, self.width = [*visual.blocks], visual.config.hidden_size
        self.patches_per_token = visual.spatial_merge_unit
        self.channel_run = visual.config.temporal_patch_size * visual.patch_size**2
        take_over_attention(self)

    def begin(self, inputs: Inputs) -> State:
        visual, (_, rows, columns) = self._visual, inputs["image_grid_thw"][0].tolist()
        side, merge, stem = visual.num_grid_per_side, visual.spatial_merge_size, visual.patch_embed
        table = visual.pos_embed.weight.view(1, side, side, -1).permute(0, 3, 1, 2).float()
        positions = F.interpolate(table, (rows, columns), mode="bilinear", align_corners=True)
        positions = _in_blocks(positions[0].permute(1, 2, 0).to(self.dtype), merge)
        places = _in_blocks(_coordinates(rows, columns, self.device).view(rows, -1, 2), merge)
        hidden = F.linear(inputs["pixel_values"], stem.proj.weight.flatten(1), stem.proj.bias)
        hidden += positions.flatten(0, 1)
        return [each[None] for each in (hidden, *visual.rotary_emb(hidden, places.flatten(0, 1)))]

    def layer(self, index: int, state: State) -> Tensor:
        hidden, *angles = (each[0] for each in state)
        whole = torch.tensor([0, len(hidden)])
        return self.layers[index](hidden, whole, angles)[None]  # type: ignore[no-any-return]

    def finish(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        return self._visual.merger(hidden[0])  # type: ignore[no-any-return]


class Gemma3(Tower):
    """SigLIP, over tiles of one size."""

    def _adopt(self, model: Any) -> None:
        self._adopt_siglip(model.model.vision_tower, model.model.multi_modal_projector)
        self.patches_per_token = self._projector.kernel_size**2

    def _adopt_siglip(self, siglip: Any, projector: Any) -> None:
        self._siglip, self._projector, config = siglip, projector, siglip.config
        self.layers, self.width = [*siglip.encoder.layers], config.hidden_size
        self.tile, self.channel_run = siglip.embeddings.num_patches, config.image_size**2
        take_over_attention(self)

    def begin(self, inputs: Inputs) -> State:
        return [self._siglip.embeddings(inputs["pixel_values"]).contiguous()]

    def layer(self, index: int, state: State) -> Tensor:
        return self.layers[index](state[0], None)  # type: ignore[no-any-return]

    def finish(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        return self._projector(self._siglip.post_layernorm(hidden)).flatten(0, 1)  # type: ignore[no-any-return]


class Idefics3(Gemma3):
    """SmolVLM's SigLIP, whose stem also takes a mask of the real patches."""

    def _adopt(self, model: Any) -> None:
        self._adopt_siglip(model.model.vision_model, model.model.connector)
        self.patches_per_token = model.config.scale_factor**2
        # Every tile is whole, so all have the same positions. The stem rounds them in the model's
        # dtype and waits for the device, so it is asked for them once.
        stem, asked = self._siglip.embeddings, list[Tensor]()
        side, pixels = stem.num_patches_per_side, stem.image_size
        blank = torch.zeros(1, 3, pixels, pixels, dtype=self.dtype, device=self.device)
        with stem.position_embedding.register_forward_pre_hook(lambda _, ids: asked.extend(ids)):
            stem(blank, torch.ones(1, side, side, dtype=torch.bool, device=self.device))
        (self._positions,) = asked

    def begin(self, inputs: Inputs) -> State:
        stem = self._siglip.embeddings
        patches = stem.patch_embedding(inputs["pixel_values"][0]).flatten(2).transpose(1, 2)
        return [patches.contiguous().add_(stem.position_embedding(self._positions))]


class Gemma4(Tower):
    """A token is the mean of a square of patches. The processor's padding is left out."""

    channel_run = 1

    def _adopt(self, model: Any) -> None:
        self._tower, self._projector = model.model.vision_tower, model.model.embed_vision
        self.layers, self.width = [*self._tower.encoder.layers], self._tower.config.hidden_size
        self._side = self._tower.config.pooling_kernel_size
        self.patches_per_token = self._side**2
        take_over_attention(self)

    def begin(self, inputs: Inputs) -> State:
        rows, columns = _gemma4_grid(inputs)
        places = _coordinates(rows, columns, self.device).flip(1)[None]
        pixels = inputs["pixel_values"][:, : rows * columns]
        hidden = self._tower.patch_embedder(pixels, places, places[..., 0] < 0)
        return [hidden, places, *self._tower.encoder.rotary_emb(hidden, places)]

    def layer(self, index: int, state: State) -> Tensor:
        hidden, places, *angles = state
        return self.layers[index](hidden, angles, position_ids=places)  # type: ignore[no-any-return]

    def finish(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        squares = _in_blocks(hidden.view(*_gemma4_grid(inputs), -1), self._side)
        pooled = squares.float().mean(1).to(self.dtype).float() * self.width**0.5
        if self._tower.config.standardize:
            pooled = (pooled - self._tower.std_bias) * self._tower.std_scale
        return self._projector(pooled.to(self.dtype))  # type: ignore[no-any-return]


class Gemma4Unified(Tower):
    """It has no layers: each square of patches is projected straight to a token."""

    channel_run, patches_per_token, graphable = 1, 1, False

    def _adopt(self, model: Any) -> None:
        self._projector, self._config = model.model.embed_vision, model.config.vision_config
        self.layers, self.width = [None], self._config.mm_embed_dim

    def begin(self, inputs: Inputs) -> State:
        (rows, columns), side = _gemma4_grid(inputs), self._config.pooling_kernel_size
        patches = inputs["pixel_values"][0, : rows * columns].view(rows, columns, -1)
        squares = _in_blocks(patches, side).view(
            -1, side, side, self._config.patch_size, self._config.patch_size * 3
        )
        pixels = squares.transpose(2, 3).flatten(1)
        places = _coordinates(rows // side, columns // side, self.device).flip(1)
        return [self._projector(pixels[None], places[None], return_dict=True).pooler_output]

    def layer(self, index: int, state: State) -> Tensor:
        return state[0]

    def finish(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        return hidden[0]


TOWERS: dict[str, type[Tower]] = {
    OMNI: Radio,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
}


def _coordinates(rows: int, columns: int, device: torch.device) -> Tensor:
    """[rows x columns, (row, column)]."""
    index = torch.arange(rows * columns, device=device)
    return torch.stack([index // columns, index % columns], 1)


def _in_blocks(grid: Tensor, side: int) -> Tensor:
    """From [rows, columns, width] to [squares, side x side, width]."""
    rows, columns, width = grid.shape
    squares = grid.reshape(rows // side, side, columns // side, side, width).transpose(1, 2)
    return squares.reshape(-1, side * side, width)


def _gemma4_grid(inputs: Inputs) -> tuple[int, int]:
    last_column, last_row = inputs["image_position_ids"][0].amax(0).tolist()
    return last_row + 1, last_column + 1
