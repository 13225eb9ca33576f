"""DeepSeek V4's own DSpark: layers of V4's kind, which its checkpoint stores under `mtp`."""

from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.hyper_connection.reference import Streams
from aserve.layers.compressed_attention import CompressedAttention
from aserve.layers.hyper_connection import Collapse
from aserve.layers.linear import UnpairedLinear
from aserve.layers.norm import RMSNorm
from aserve.models.deepseek_v4 import WINDOW, DeepseekV4ForCausalLM, DeepseekV4Layer
from aserve.models.drafters.base import DraftVocabulary
from aserve.models.drafters.dspark import BlockDrafter, ConfidenceHead, MarkovHead


class DeepseekV4DSpark(BlockDrafter):
    def __init__(self, target: DeepseekV4ForCausalLM) -> None:
        config, hidden = target.config, target.hidden_size
        if config.dspark_noise_token_id >= config.vocab_size:
            raise ValueError("dspark_noise_token_id is outside the vocabulary")
        self.taps = tuple(layer + 1 for layer in config.dspark_target_layer_ids)
        self.block = self.most_drafts = config.dspark_block_size
        self.mask_token, self._streams = config.dspark_noise_token_id, config.hc_mult
        names = [f"model.mtp.{index}" for index in range(config.dspark_layers)]
        first, last, rank = names[0], names[-1], config.dspark_markov_rank
        self.vocabulary = DraftVocabulary(target.vocabulary)
        inputs = len(self.taps) * hidden
        self.fc = UnpairedLinear(f"{first}.main_proj", inputs, hidden, target.partition)
        self.context_norm = RMSNorm(f"{first}.main_norm", hidden, config.rms_norm_eps)
        window = config.sliding_window + self.block  # the block comes on top of a whole window
        self._layers = [
            DeepseekV4Layer(
                name,
                target.streams,
                target.build_attention(f"{name}.attn", WINDOW, window),
                target.build_experts(f"{name}.ffn", by_id=False),
            )
            for name in names
        ]
        self._collapse = Collapse(f"{last}.hc_head", f"{last}.norm", target.streams, last=True)
        self.markov = MarkovHead(f"{last}.markov_head", config.vocab_size, rank)
        self.confidence = ConfidenceHead(f"{last}.confidence_head", hidden + rank, bias=False)

    def write_caches(self, context: GemmInput, batch: Batch) -> None:
        for attention in self.find(CompressedAttention):
            attention.write_cache(context, batch)

    def backbone(self, embedded: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        streams = Streams(embedded.repeat(1, self._streams))
        for layer in self._layers:
            streams = layer(streams, batch, None)
        collapsed, normed, *_ = self._collapse(streams, "plain")[0]
        assert normed is not None
        return normed, collapsed
