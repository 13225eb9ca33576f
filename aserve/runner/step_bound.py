"""The size of a step that holds both prompts and decodes, whose streams all wait for its end."""

from aserve.models.sharded import ShardedModel

# Multiply-adds in 16 bits. With attention and the small kernels, an H100 takes about 40 ms.
_STEP_WORK = 11e12
# With fewer tokens for each weight, reading the weights takes a noticeable share of a step.
_FEWEST_TOKENS = 1024  # before the step's size is rounded to the nearest `_GRAIN`
_GRAIN = 512  # tokens; GEMMs of other sizes more often leave their last wave of tiles half empty


def mixed_step_tokens(sharded: ShardedModel, *, fp8: bool) -> int:
    """It follows from the model's sizes, and not from a timing, so every launch has the same."""
    layers = sharded.model.layers
    active = sum(layer.active_parameters() for layer in layers)
    held = sum(weight.shard.numel for layer in layers for weight in layer.weights())
    in_time = _STEP_WORK * (2 if fp8 else 1) / (active * sharded.placement.mesh.pp)
    efficient = _FEWEST_TOKENS * held / active  # an expert sees only some of the tokens
    return round(max(in_time, efficient) / _GRAIN) * _GRAIN
