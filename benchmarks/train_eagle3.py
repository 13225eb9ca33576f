"""Train a small EAGLE-3 head on a Llama's own greedy replies, and save it in the authors' layout.

python -m benchmarks.train_eagle3 MODEL QUESTIONS COUNT SECONDS FOLDER

QUESTIONS is as for `benchmarks.speculation`. Measure the head on other questions. SECONDS is how
long it trains, once the replies are written.
"""

import json
import random
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer

from aserve import LLM
from benchmarks.speculation import MAX_TOKENS, read_chats

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DRAFT_VOCABULARY, MLP_WIDTH, PASSES = 3072, 896, 3
WARM_UP = 100  # steps, after which the learning rate falls to nothing by the deadline
BEFORE_LOOPS = 128  # tokens that are kept of a reply that never stops
# Not cuDNN, which builds a plan for each new length.
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
BATCH, LEARNING_RATE = (48, 2.5e-3) if DEVICE == "cuda" else (4, 1.5e-3)


def linears(**sizes):
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


class Head(nn.Module):
    """Its parameters have the names that a checkpoint gives them."""

    def __init__(self, target, ids):
        super().__init__()
        config = target.config
        hidden, inner, self.size = config.hidden_size, MLP_WIDTH, config.head_dim
        queries = config.num_attention_heads * self.size
        keys = config.num_key_value_heads * self.size
        self.fc, self.lm_head = linears(a=(3 * hidden, hidden), b=(hidden, len(ids))).values()
        self.norm = nn.RMSNorm(hidden, config.rms_norm_eps)
        norms = "input_layernorm", "hidden_norm", "post_attention_layernorm"
        self.midlayer = nn.ModuleDict({n: nn.RMSNorm(hidden, config.rms_norm_eps) for n in norms})
        self.midlayer["self_attn"] = linears(
            q_proj=(2 * hidden, queries),
            k_proj=(2 * hidden, keys),
            v_proj=(2 * hidden, keys),
            o_proj=(queries, hidden),
        )
        self.midlayer["mlp"] = linears(
            gate_proj=(hidden, inner), up_proj=(hidden, inner), down_proj=(inner, hidden)
        )
        self.lm_head.weight.data.copy_(target.lm_head.weight[ids])
        self.norm.weight.data.copy_(target.model.norm.weight)

    def advance(self, states, embedded, rotation, keys, values):
        """One pass at every position. It appends to the earlier passes' keys and values."""
        layer, attention, mlp = self.midlayer, self.midlayer.self_attn, self.midlayer.mlp
        x = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], dim=-1)
        q, k, v = (
            attention[f"{name}_proj"](x).unflatten(-1, (-1, self.size)).transpose(1, 2)
            for name in "qkv"
        )
        group = q.shape[1] // k.shape[1]
        keys.append(rotate(k, *rotation).repeat_interleave(group, dim=1))
        values.append(v.repeat_interleave(group, dim=1))
        # As in drafting, a pass sees the true context, and then only its own chain of drafts.
        own = torch.eye(x.shape[1], dtype=torch.bool, device=DEVICE)
        seen = torch.cat([torch.ones_like(own).tril(), *[own] * (len(keys) - 1)], dim=1)
        mixed = F.scaled_dot_product_attention(
            rotate(q, *rotation), torch.cat(keys, 2), torch.cat(values, 2), seen
        )
        states = states + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        x = layer.post_attention_layernorm(states)
        return states + mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x))


def rotate(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)


def write_texts(model, chats):
    """Each text is a prompt's tokens and its reply's."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    with LLM(model, max_model_len=1024, kv_cache_tokens=100_000) as llm:
        streams = [llm.generate(ids, temperature=0, max_tokens=MAX_TOKENS) for ids in prompts]
        replies = [stream.result() for stream in streams]
    kept = [r.token_ids[: None if r.finish_reason == "stop" else BEFORE_LOOPS] for r in replies]
    return [*zip(prompts, kept, strict=True)]


@torch.no_grad()
def read_batch(target, texts, taps):
    """The texts' tokens, which of them are replies, and the target's tapped and final states."""
    length = max(len(prompt + reply) for prompt, reply in texts) + PASSES
    tokens = torch.tensor([(p + r + [0] * length)[:length] for p, r in texts], device=DEVICE)
    replied = [([False] * len(p) + [True] * len(r) + [False] * length)[:length] for p, r in texts]
    states = target.model(tokens, output_hidden_states=True, use_cache=False).hidden_states
    tapped = torch.cat([states[depth] for depth in taps], dim=-1)
    return tokens, torch.tensor(replied, device=DEVICE), tapped, states[-1]


def loss_of(head, target, target_head, tokens, replied, tapped, final):
    """The cross entropy with the target's sharpened distribution, since replies are greedy."""
    length = tokens.shape[1] - PASSES - 1
    wanted = (2 * F.linear(final, target_head).float()).softmax(-1)
    states, keys, values, loss = head.fc(tapped[:, :length]).float(), [], [], 0
    for n in range(PASSES):
        rotation = target.model.rotary_emb(states, torch.arange(n, n + length, device=DEVICE)[None])
        following = slice(n + 1, n + 1 + length)
        embedded = target.model.embed_tokens(tokens[:, following]).float()
        states = head.advance(states, embedded, rotation, keys, values)
        counts = replied[:, n + 2 : n + 2 + length] & replied[:, 1 : 1 + length]
        logprobs = head.lm_head(head.norm(states)).float().log_softmax(-1)
        # Weighed and not indexed, which would wait for the GPU.
        loss -= 0.8**n * ((logprobs * wanted[:, following]).sum(-1) * counts).sum() / counts.sum()
    return loss


def train(target, texts, taps, ids, deadline):
    texts = sorted(texts, key=lambda text: len(text[0] + text[1]))
    batches = [read_batch(target, texts[n : n + BATCH], taps) for n in range(0, len(texts), BATCH)]
    head, target_head = Head(target, ids).to(DEVICE), target.lm_head.weight[ids]
    # Some of a Llama's channels are thousands of times as large as the others.
    sample = torch.cat([tapped[replied] for _, replied, tapped, _ in batches[::8]]).float()
    scale = sample.square().mean(0).rsqrt().to(target.dtype)
    for _, _, tapped, _ in batches:
        tapped *= scale
    optimizer = torch.optim.AdamW(
        head.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    seconds, steps = deadline - time.time(), 0
    while time.time() < deadline:
        losses = []
        for batch in random.sample(batches, len(batches)):
            steps, left = steps + 1, (deadline - time.time()) / seconds
            if left <= 0:
                break
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(steps / WARM_UP, left)
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = loss_of(head, target, target_head, *batch)
            loss.backward()
            nn.utils.clip_grad_norm_(head.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        print(f"step {steps}: loss {sum(losses) / max(len(losses), 1):.3f}", flush=True)
    head.fc.weight.data *= scale
    return head


def save(folder, head, target, taps, ids):
    tensors = {name: each.bfloat16().cpu() for name, each in head.state_dict().items()}
    config = target.config.to_dict() | dict(
        num_hidden_layers=1,
        intermediate_size=MLP_WIDTH,
        draft_vocab_size=len(ids),
        eagle_aux_hidden_state_layer_ids=taps,
    )
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | {"d2t": ids - torch.arange(len(ids))}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2))


@sdpa_kernel(ATTENTION)
def fit(model, texts, deadline, folder):
    random.seed(0)
    torch.manual_seed(0)
    counts = Counter(token for _, reply in texts for token in reply)
    print(f"{len(texts)} replies of {counts.total()} tokens", flush=True)
    ids = torch.tensor(sorted(token for token, _ in counts.most_common(DRAFT_VOCABULARY)))
    target = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    depth = target.requires_grad_(False).to(DEVICE).config.num_hidden_layers
    taps = [depth // 2, depth - 5, depth - 1]
    save(Path(folder), train(target, texts, taps, ids, deadline), target, taps, ids)


if __name__ == "__main__":
    model, questions, count, seconds, folder = sys.argv[1:]
    texts = write_texts(model, read_chats(questions, int(count)))
    fit(model, texts, time.time() + float(seconds), folder)
