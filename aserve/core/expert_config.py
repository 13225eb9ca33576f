"""How each family lays out its experts and routes tokens to them."""

from typing import Annotated, Any

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1)]


class ExpertConfig(Struct, frozen=True, kw_only=True):
    count: Size
    per_token: Size
    inner_size: Size
    layers: tuple[int, ...]  # that have experts; the others are dense
    shared: Annotated[int, Meta(ge=0)] = 0  # further experts, which every token takes
    sigmoid: bool = False  # else softmax. With it comes a bias that counts only for the choice
    normalize: bool = True  # whether a token's shares add up to 1, before the scale
    scale: float = 1.0
    groups: Size = 1
    groups_per_token: Size = 1
    # The names in the checkpoint. Without projections, all experts lie in two stacked tensors.
    block: str = "mlp"
    router: str = "gate"
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")

    def __post_init__(self) -> None:
        size, extra = divmod(self.count, self.groups)
        if extra or self.groups_per_token > self.groups:
            raise ValueError(
                f"{self.count} experts do not make {self.groups} equal groups, of which a token "
                f"takes {self.groups_per_token}"
            )
        if self.sigmoid and size < 2:
            raise ValueError("a group is scored by its two best experts, and these have one each")
        if self.per_token > (reach := size * self.groups_per_token):
            raise ValueError(f"a token cannot take {self.per_token} of {reach} experts")


def read_experts(config: dict[str, Any]) -> dict[str, Any] | None:
    family, layers = config["model_type"], range(config["num_hidden_layers"])
    if family in ("granitemoe", "mixtral"):
        own = {
            "count": config["num_local_experts"],
            "inner_size": config["intermediate_size"],
            "layers": [*layers],
            "block": "block_sparse_moe",
            "router": "gate" if family == "mixtral" else "router.layer",
            "projections": ("w1", "w3", "w2") if family == "mixtral" else (),
        }
    elif family == "qwen3_moe":
        dense, step = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step", 1)
        own = {
            "count": config.get("num_experts") or config["num_local_experts"],
            "inner_size": config["moe_intermediate_size"],
            "layers": [n for n in layers if n not in dense and (n + 1) % step == 0],
            "normalize": config.get("norm_topk_prob", False),
        }
    elif family in ("deepseek_v2", "deepseek_v3"):
        own = _deepseek(config, layers)
    else:
        return None
    return own | {"per_token": config["num_experts_per_tok"]}


def _deepseek(config: dict[str, Any], layers: range) -> dict[str, Any]:
    third = config["model_type"] == "deepseek_v3"
    known: dict[str, list[object]] = {
        "topk_method": ["noaux_tc"] if third else ["greedy", "group_limited_greedy"],
        "scoring_func": ["sigmoid" if third else "softmax"],
        "moe_layer_freq": [1],
        "norm_topk_prob": [True, False] if third else [False],
    }
    for key, values in known.items():
        if config.get(key) not in (None, *values):
            raise ValueError(f"{key}={config[key]} is not supported for {config['model_type']}")
    grouped = third or config.get("topk_method") == "group_limited_greedy"
    return {
        "count": config["n_routed_experts"],
        "inner_size": config["moe_intermediate_size"],
        "layers": [n for n in layers if n >= config["first_k_dense_replace"]],
        "shared": config["n_shared_experts"] or 0,
        "sigmoid": third,
        "normalize": bool(config.get("norm_topk_prob")),
        "scale": config["routed_scaling_factor"],
        "groups": config["n_group"] if grouped else 1,
        "groups_per_token": config["topk_group"] if grouped else 1,
    }
