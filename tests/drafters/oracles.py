"""Small random drafters, each with its draft logits by transformers' or speculators' modules.

A builder returns a `Case`. Its `logits(known, drafts)` has a line for each draft.
"""

import json
import shutil
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import MagicMock, patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, Qwen3Config
from transformers.modeling_layers import MtpModel

from tests.checkpoints import SMALL
from tests.engine import Oracle

VOCABULARY = 259
LAYER = SMALL | dict(vocab_size=VOCABULARY, num_hidden_layers=1, rope_theta=3000.0)
MASK = 9


class Case(NamedTuple):
    target: Path
    options: dict
    logits: Callable


def speculators():
    """It is installed without its dependencies, which only its training needs."""
    if not find_spec("speculators"):
        pytest.skip("needs `pip install --no-deps speculators`")
    import transformers.generation.utils  # noqa: F401  (which must not find the stand-ins)

    absent = [name for name in ("datasets", "hs_connectors", "loguru") if not find_spec(name)]
    sys.modules.update(stand_ins := {name: MagicMock() for name in absent})
    try:
        import speculators.models
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return speculators.models


def randomized(module):
    generator = torch.Generator().manual_seed(1)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(float("norm" in name), 0.15, generator=generator)
    return module.eval()


def write_drafter(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    return dict(draft_model=str(folder))


def with_tensors(source, folder, tensors, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    written = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(written | config))
    file = folder / "model.safetensors"
    save_file(load_file(file) | tensors, file, {"format": "pt"})
    return folder


def hidden_states(model, tokens):
    return model(torch.tensor([tokens]), output_hidden_states=True).hidden_states


def causal(count):
    return torch.full((count, count), -torch.inf).triu(1)[None, None]


def draft_model(checkpoint, folder, target="llama", family="qwen2"):
    own = checkpoint(family, vocab_size=VOCABULARY + 5, hidden_size=32)
    model = Oracle(own).model

    def logits(known, drafts):
        return model(torch.tensor([known + drafts[:-1]])).logits[0, len(known) - 1 :]

    return Case(checkpoint(target, vocab_size=VOCABULARY), dict(draft_model=str(own)), logits)


def eagle3(checkpoint, folder, target="llama", authors=False, layer="llama", **settings):
    source, models = checkpoint(target, vocab_size=VOCABULARY), speculators()
    oracle, inner = Oracle(source).model, AutoConfig.for_model(layer, **LAYER)
    inner._attn_implementation = "eager"
    config = models.Eagle3SpeculatorConfig(
        transformer_layer_config=inner, draft_vocab_size=100, **settings
    )
    model = randomized(models.Eagle3DraftModel(config))
    ids = torch.arange(100) * 2 + 4
    tensors = {name: each for name, each in model.state_dict().items() if "verifier" not in name}
    tensors["d2t"] = ids - torch.arange(100)
    if authors:  # they name the layer otherwise, borrow the embedding, and publish a pickle
        model.embed_tokens = oracle.get_input_embeddings()
        written = inner.to_dict() | dict(architectures=["LlamaForCausalLM"], draft_vocab_size=100)
        (folder / "config.json").write_text(json.dumps(written))
        named = {
            n.replace("layers.0", "midlayer"): t for n, t in tensors.items() if "embed" not in n
        }
        torch.save(named, folder / "pytorch_model.bin")
    else:
        write_drafter(folder, json.loads(config.to_json_string()), tensors)
    depth = oracle.config.num_hidden_layers
    taps = config.eagle_aux_hidden_state_layer_ids or [2, depth // 2, depth - 3]

    def logits(known, drafts):
        """Their training pass, in which the drafts stand for the true tokens."""
        tokens, lines = known + drafts[:-1], []
        states = hidden_states(oracle, tokens[:-1])
        states, next_ids = torch.cat([states[n] for n in taps], -1), torch.tensor([tokens[1:]])
        hook = model.lm_head.register_forward_hook(lambda *seen: lines.append(seen[2]))
        with hook, torch.compiler.set_stance("force_eager"):
            model(states, next_ids, torch.zeros_like(next_ids), ttt_steps=len(drafts))
        whole = torch.full((len(drafts), VOCABULARY), -torch.inf)
        return whole.index_copy(1, ids, torch.cat(lines)[:, len(known) - 2])

    return Case(source, dict(draft_model=str(folder)), logits)


def dspark(checkpoint, folder, target="llama", dflash=False):
    source, models = checkpoint(target, vocab_size=VOCABULARY), speculators()
    oracle, inner = Oracle(source).model, Qwen3Config(**LAYER | dict(num_hidden_layers=2))
    inner._attn_implementation, taps, block = "eager", [0, 2], 4
    config = models.DSparkSpeculatorConfig(
        transformer_layer_config=inner, draft_vocab_size=VOCABULARY, block_size=block,
        aux_hidden_state_layer_ids=taps, mask_token_id=MASK, markov_rank=8,
    )  # fmt: skip
    model = randomized(models.DSparkDraftModel(config))
    tensors = {name: each for name, each in model.state_dict().items() if "verifier" not in name}
    written, own = inner.to_dict() | dict(block_size=block), dict(mask_token_id=MASK)
    if dflash:
        model.embed_tokens, model.lm_head = oracle.get_input_embeddings(), oracle.lm_head
        tensors = {n: t for n, t in tensors.items() if "head." not in n and "embed" not in n}
        written |= dict(
            architectures=["DFlashDraftModel"], dflash_config=own | dict(target_layer_ids=taps)
        )
    else:
        written |= own | dict(
            architectures=["Qwen3DSparkModel"], target_layer_ids=taps, markov_rank=8
        )
        written |= dict(enable_confidence_head=True, confidence_head_with_markov=True)

    def logits(known, drafts):
        states = hidden_states(oracle, known[:-1])
        context = model.hidden_norm(model.fc(torch.cat([states[n + 1] for n in taps], -1)))
        x = model.embed_tokens(torch.tensor([known[-1:] + [MASK] * (block - 1)]))
        angles = model.rotary_emb(x, torch.arange(len(known) - 1 + block)[None])
        for each in model.layers:
            x = each(target_hidden=context, hidden_states=x, position_embeddings=angles)
        x = model.norm(x)[:, dflash : dflash + len(drafts)]
        if dflash:
            return model.lm_head(x)[0]
        previous = torch.tensor([known[-1:] + drafts[:-1]])
        bias = model.markov_head.block_bias(prev_token_ids=previous, hidden_states=x)
        both = torch.cat([x, model.markov_head.prev_embeddings(previous)], -1)
        return (model.lm_head(x) + bias)[0], model.confidence_head(both)[0].sigmoid()

    return Case(source, write_drafter(folder, written, tensors), logits)


def chained(oracle, layer):
    """`layer(states, embedded, positions)` is run on the whole text again for each draft."""

    def logits(known, drafts):
        tokens, states = known + drafts, hidden_states(oracle, known[:-1])[-1]
        for end in range(len(known), len(tokens)):
            embedded = oracle.get_input_embeddings()(torch.tensor([tokens[1:end]]))
            newest = layer(states, embedded, torch.arange(1, end)[None])[:, -1:]
            states = torch.cat([states, newest], 1)
        return oracle.lm_head(states[0, len(known) - 1 :])

    return logits


def deepseek_mtp(checkpoint, folder, family="deepseek_v3"):
    """A fifth layer becomes the draft layer."""
    shapes = {"enorm": [64], "hnorm": [64], "shared_head.norm": [64], "eh_proj": [64, 128]}
    generator = torch.Generator().manual_seed(2)
    extra = {
        f"model.layers.4.{name}.weight": 0.2 * torch.randn(shape, generator=generator)
        + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    source = checkpoint(family, vocab_size=VOCABULARY, num_hidden_layers=5)
    with_tensors(source, folder, extra, num_hidden_layers=4, num_nextn_predict_layers=1)
    oracle = Oracle(folder).model
    oracle._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4\..*"]
    model = MtpModel.from_pretrained(oracle)

    def layer(states, embedded, positions):
        from transformers.cache_utils import MtpCache

        cache = MtpCache(config=model.config)
        return model.forward_layer(0, states, positions, cache, inputs_embeds=embedded)

    return Case(folder, dict(speculative="mtp"), chained(oracle, layer))


def qwen_mtp(checkpoint, folder, family="qwen3_5_text"):
    source = checkpoint(family, vocab_size=VOCABULARY)
    oracle, classes = Oracle(source).model, speculators().mtp.model_definitions.mtp_model_classes
    model = randomized(classes[family].first_layer_class(oracle.config))
    names = {
        "hidden_layernorm": "pre_fc_norm_hidden",
        "token_layernorm": "pre_fc_norm_embedding",
        "input_proj": "fc",
        "final_layernorm": "norm",
    }
    tensors = {}
    for name, tensor in model.state_dict().items():
        first, _, rest = name.partition(".")
        tensors[f"mtp.{names.get(first, f'layers.0.{first}')}.{rest}"] = tensor

    def layer(states, embedded, positions):
        angles = oracle.model.rotary_emb(states, positions.expand(3, 1, -1))
        return model(states, embedded, causal(states.shape[1]), positions, angles)

    return Case(
        with_tensors(source, folder, tensors), dict(speculative="mtp"), chained(oracle, layer)
    )


def nemotron_mtp(checkpoint, folder):
    """The layers are transformers', but no package has what joins them: that is written here."""
    source = checkpoint("nemotron_h", vocab_size=VOCABULARY)
    other = checkpoint("nemotron_h", hybrid_override_pattern="*E", num_hidden_layers=2)
    oracle, model = Oracle(source).model, Oracle(other).model.model
    norms = {name: torch.nn.RMSNorm(64, 1e-5) for name in ("enorm", "hnorm")}
    parts = randomized(torch.nn.ModuleDict(norms | dict(eh_proj=torch.nn.Linear(128, 64, False))))
    tensors = {f"mtp.layers.0.{name}": each for name, each in parts.state_dict().items()}
    for name, tensor in load_file(other / "model.safetensors").items():
        if "layers." in name or "norm_f" in name:
            tensors[
                name.replace("backbone", "mtp").replace("norm_f", "layers.1.final_layernorm")
            ] = tensor

    def layer(states, embedded, positions):
        x = parts.eh_proj(torch.cat([parts.enorm(embedded), parts.hnorm(states)], -1))
        return model(inputs_embeds=x, use_cache=False).last_hidden_state

    with_tensors(source, folder, tensors, num_nextn_predict_layers=1)
    return Case(folder, dict(speculative="mtp"), chained(oracle, layer))


def v4_dspark(checkpoint, folder):
    """The layers are transformers', but no package has what joins them: that is written here."""
    source, taps, block = checkpoint("deepseek_v4", vocab_size=VOCABULARY), [1, 3], 3
    other = checkpoint(
        "deepseek_v4", num_hidden_layers=3, compress_ratios=[0] * 3, mlp_layer_types=["moe"] * 3
    )
    oracle, model, nn = Oracle(source).model, Oracle(other).model.model, torch.nn
    modules = {
        "0.main_proj": nn.Linear(128, 64, False),
        "0.main_norm": nn.RMSNorm(64, 1e-3),
        "2.markov_head.markov_w1": nn.Embedding(VOCABULARY, 8),
        "2.markov_head.markov_w2": nn.Linear(8, VOCABULARY, False),
        "2.confidence_head.proj": nn.Linear(72, 1, False),
    }
    project, norm, embed, bias, confidence = randomized(nn.ModuleList(modules.values()))
    tensors = {f"mtp.{name}.weight": each.weight.data for name, each in modules.items()}
    renames = {
        "model.layers.": "mtp.",
        "model.hc_head.hc": "mtp.2.hc_head",
        "model.norm": "mtp.2.norm",
    }
    for name, tensor in load_file(other / "model.safetensors").items():
        tensors |= {name.replace(a, b): tensor for a, b in renames.items() if name.startswith(a)}
    settings = dict(block_size=block, target_layer_ids=taps, noise_token_id=MASK, markov_rank=8)
    with_tensors(source, folder, tensors, **{f"dspark_{key}": n for key, n in settings.items()})

    def logits(known, drafts):
        outputs = []
        hooks = [
            oracle.model.layers[n].register_forward_hook(lambda *seen: outputs.append(seen[2]))
            for n in taps
        ]
        oracle(torch.tensor([known[:-1]]))
        for hook in hooks:
            hook.remove()
        context = norm(project(torch.cat([each.mean(2) for each in outputs], -1)))
        context = context[:, -oracle.config.sliding_window :]
        x = oracle.model.embed_tokens(torch.tensor([known[-1:] + [MASK] * (block - 1)]))
        positions = torch.arange(-context.shape[1], block)[None] + len(known) - 1
        arguments = dict(
            position_embeddings=dict(main=model.rotary_emb(x, positions, "main")),
            attention_mask=dict(sliding_attention=None),
            position_ids=positions,
        )
        streams = x[:, :, None].repeat(1, 1, 4, 1)
        for layer in model.layers:

            def after_the_context(hidden_states, attend=layer.self_attn.forward, **_):
                return attend(torch.cat([context, hidden_states], 1), **arguments)[0][
                    :, -block:
                ], None

            with patch.object(layer.self_attn, "forward", after_the_context):
                streams = layer(streams)
        x = model.hc_head(streams)[0, : len(drafts)]
        previous = embed(torch.tensor(known[-1:] + drafts[:-1]))
        chances = confidence(torch.cat([x, previous], -1))[:, 0].sigmoid()
        return oracle.lm_head(model.norm(x)) + bias(previous), chances

    return Case(folder, dict(speculative="dspark"), logits)
