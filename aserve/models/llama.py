"""Llama: pre-norm layers of grouped-query attention and a SwiGLU MLP."""

from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.layers.attention import Attention
from aserve.layers.mixer import Mixer
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.layers.norm import ResidualNorm
from aserve.layers.recurrent import RecurrentMixer
from aserve.models.decoder import Decoder, DecoderConfig
from aserve.moe.block import MoEBlock


class LlamaConfig(DecoderConfig, frozen=True, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


class LlamaLayer(Module):
    """h = x + attention(norm(x)), then h + mlp(norm(h)). Many families put their blocks in it."""

    def __init__(
        self,
        name: str,
        config: DecoderConfig,
        attention: Mixer | RecurrentMixer,
        mlp: MLP | MoEBlock,
        multiplier: float | None = None,  # of each block's output, as in Granite
    ) -> None:
        hidden, norm = config.hidden_size, config.norm
        self.attention_norm = ResidualNorm(f"{name}.input_layernorm", hidden, *norm)
        self.attention = attention
        self.mlp_norm = ResidualNorm(f"{name}.post_attention_layernorm", hidden, *norm)
        self.mlp = mlp
        self._multiplier = multiplier

    def __call__(
        self, x: Tensor, residual: Tensor | None, batch: Batch, needed: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        attention, mlp = self.attention, self.mlp
        normed, residual = self.attention_norm(x, residual, attention.takes, attention.first_linear)
        x = self._scaled(attention(normed, batch))
        if needed is not None:
            x, residual = x[needed], residual[needed]
        normed, residual = self.mlp_norm(x, residual, mlp.takes, mlp.first_linear)
        return self._scaled(mlp(normed)), residual

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self._multiplier is None else x * self._multiplier


class LlamaForCausalLM(Decoder[LlamaConfig]):
    Config = LlamaConfig

    def build_layer(self, name: str, index: int) -> Module:
        config, partition = self.config, self.partition
        attention = Attention(
            f"{name}.self_attn",
            partition,
            self.rotary,
            *config.attention_sizes,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        hidden, inner = config.hidden_size, config.intermediate_size
        mlp = MLP(f"{name}.mlp", hidden, inner, partition, bias=config.mlp_bias)
        return LlamaLayer(name, config, attention, mlp)
