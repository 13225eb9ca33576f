"""Small random models that embed or rerank, with the files that sentence-transformers writes."""

import json
import string

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from aserve.core.messages import Load
from aserve.core.options import Options
from aserve.core.pooling import PoolingPlan
from aserve.core.pooling_files import read_pooling_model
from aserve.llm.pooling import PoolingPreparer
from aserve.pooling.runner import PoolingRunner

SMALL = dict(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=202,
    initializer_range=0.2,
    pad_token_id=1,
    bos_token_id=2,
    eos_token_id=3,
)
_GROUPED = dict(num_key_value_heads=2)
FAMILIES = {
    "bert": {},
    "roberta": dict(type_vocab_size=1),
    "xlm-roberta": dict(type_vocab_size=1, hidden_act="gelu_new"),
    "mpnet": {},
    "modernbert": dict(local_attention=16, cls_token_id=2, sep_token_id=3),
    "llama": _GROUPED | dict(attention_bias=True, mlp_bias=True),
    "mistral": _GROUPED | dict(sliding_window=9),
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | dict(head_dim=16),
}
# The last is longer than the distances that MPNet tells apart.
TEXTS = ["a", "Two cats", "sat on a", "a text with <pad> in it", "some more words, " * 10]


def write_model(folder, family, head="", **overrides):
    """`head` ends the name of transformers' class. One letter is one token."""
    import transformers

    settings = SMALL | FAMILIES[family] | overrides
    config = transformers.AutoConfig.for_model(family, **{"num_labels": 1} | settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
        for parameter in model.parameters():
            if parameter.ndim == 1:  # zeros and ones would hide a bias or norm that is not loaded
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    _write_tokenizer(folder, typed=family == "bert")
    return model


def write_modules(folder, pooling, *later, length=None, **settings):
    """Each of `later` is a module's class and its config. `settings` are the whole model's."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": _type("Transformer")}]
    for index, (kind, config) in enumerate([("Pooling", pooling), *later], 1):
        path = folder / f"{index}_{kind}"
        listed.append({"idx": index, "name": str(index), "path": path.name, "type": _type(kind)})
        path.mkdir(exist_ok=True)
        width = {"word_embedding_dimension": SMALL["hidden_size"]} if kind == "Pooling" else {}
        (path / "config.json").write_text(json.dumps(config | width))
        if kind == "Dense":
            shape = config["out_features"], config["in_features"]
            random = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / 8
            tensors = {"linear.weight": random, "linear.bias": random[:, 0].clone()}
            save_file(tensors, path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": length}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))


def amend(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class InProcess:
    """A model's preparer and runner, with no rank process between them."""

    def __init__(self, folder, device="cpu", **options):
        config, pooling = read_pooling_model(folder)
        load = Load(
            model="",
            folder=str(folder),
            config=config,
            options=Options(**options),
            tokenizer_size=config.vocab_size,
            pooling=pooling,
        )
        self.runner = PoolingRunner(load, torch.device(device), 1, lambda *progress: None)
        capacity = self.runner.start(self.runner.measure())
        self.preparer = PoolingPreparer(folder, config.vocab_size, pooling)
        self.preparer.window = capacity.max_model_len
        self.preparer.settle(capacity)

    def run(self, job):
        for pack in job.packs:
            plan = PoolingPlan(number=0, tokens=pack.job.prompt, spans=pack.spans)
            pack.vectors = self.runner.executor.launch(plan).wait().vectors
        return job


def _type(kind):
    return f"sentence_transformers.models.{kind}"


def _write_tokenizer(folder, typed):
    special = ["<unk>", "<pad>", "<s>", "</s>"]
    pieces = special + list(string.printable)
    tokenizer = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(pieces)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.add_special_tokens(special)
    pair = "<s> $A </s> $B:1 </s>:1" if typed else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", pair, [("<s>", 2), ("</s>", 3)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * typed
    settings = dict(tokenizer_class="PreTrainedTokenizerFast", model_input_names=names)
    settings |= dict(pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
