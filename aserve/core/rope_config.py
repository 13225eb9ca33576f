"""The rotary embedding's settings in config.json, in their older and newer spellings."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Share = Annotated[float, Meta(gt=0, le=1)]

# Each scaling, with the keys that it cannot do without.
ROPE_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": (),  # differs from the default only past the context length, where no request goes
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
    "proportional": (),  # pairs span the whole head, and only the fastest of them turn
}


class RopeConfig(Struct, frozen=True, kw_only=True):
    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: Size
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    partial_rotary_factor: Share = 1.0  # of each head, the part that is rotated


class PositionSettings(Struct, frozen=True, kw_only=True):
    """The keys of config.json that describe positions, as they are written."""

    max_position_embeddings: Size
    original_max_position_embeddings: Size | None = None
    rope_theta: float | None = None
    partial_rotary_factor: Share | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None

    @property
    def rope(self) -> RopeConfig:
        # A `rope_scaling` that was added by hand to a newer file overrides its `rope_parameters`.
        parameters = self.rope_parameters or {}
        scaling = self.rope_scaling or parameters
        kind = scaling.get("rope_type") or scaling.get("type") or "default"
        if kind not in ROPE_SCALINGS:
            raise ValueError(
                f"the RoPE scaling {kind} is not supported, only {', '.join(ROPE_SCALINGS)}"
            )
        given = {key: value for key, value in scaling.items() if value is not None}
        if missing := [key for key in ROPE_SCALINGS[kind] if key not in given]:
            raise ValueError(f"the RoPE scaling {kind} needs {', '.join(missing)}")
        defaults = {
            # Files older than the key, such as Llama 2's, mean 10000.
            "rope_theta": parameters.get("rope_theta") or self.rope_theta or 10000.0,
            "original_max_position_embeddings": self.original_max_position_embeddings
            or self.max_position_embeddings,
            "partial_rotary_factor": parameters.get("partial_rotary_factor")
            or self.partial_rotary_factor
            or 1.0,
        }
        return msgspec.convert(defaults | given | {"rope_type": kind}, RopeConfig, strict=False)

    @property
    def context_length(self) -> int:
        if (rope := self.rope).rope_type != "yarn":
            return self.max_position_embeddings
        # Users switch YaRN on by adding `rope_scaling`, and leave the old limit beside it.
        stretched = int(rope.original_max_position_embeddings * rope.factor)
        return max(self.max_position_embeddings, stretched)
