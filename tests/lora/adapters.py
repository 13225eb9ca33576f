"""Random adapters that peft writes, and peft as the oracle of what they do."""

import torch

from aserve.core.adapters import AdapterSource, read_adapter_folder
from aserve.core.messages import Command
from tests.engine import Oracle, Reply

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# Between them they use every setting that changes an adapter's maths.
THREE = {
    "all": dict(r=8, lora_alpha=16, target_modules="all-linear"),
    "rs": dict(r=20, lora_alpha=6, use_rslora=True, target_modules=["q_proj", "v_proj", "up_proj"]),
    "patterns": dict(
        r=4,
        target_modules=["k_proj", "o_proj", "down_proj"],
        layers_to_transform=[0, 1, 3],
        rank_pattern={"o_proj": 6, r"^model\.layers\.3\.mlp\.down_proj": 2},
        alpha_pattern={"k_proj": 3, "1.self_attn.o_proj": 20},
    ),
}
PROMPTS = [[*range(10, 50)], [7], [*range(200, 100, -3)], [9, 8] * 9]


def write_adapter(base, folder, seed=0, safetensors=True, **settings):
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        config = LoraConfig(**{"target_modules": LINEARS, "task_type": "CAUSAL_LM"} | settings)
        model = get_peft_model(Oracle(base).model, config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # which starts as zeros
                parameter.normal_(0, 0.1)
    model.save_pretrained(folder, safe_serialization=safetensors)
    return folder


class PeftOracle(Oracle):
    def __init__(self, base, adapter=None, **settings):
        from peft import PeftModel

        super().__init__(base, **settings)
        if adapter is not None:
            device = str(self.model.device)
            self.model = PeftModel.from_pretrained(self.model, adapter, torch_device=device)

    def check(self, prompt, completion):
        self.check_greedy(prompt, Reply(completion.token_ids, completion.logprobs))


def obey(engine, action, **fields):
    """For an engine in this process. Returns the refusal, if there is one."""
    return engine.runner.commands.run(Command(action, **fields), lambda: None).refusal


def load_adapters(engine, *folders):
    """They get the ids from 1."""
    read = enumerate(map(read_adapter_folder, folders), 1)
    sources = [AdapterSource(id, f"n{id}", config, [str(file)]) for id, (config, file) in read]
    refusal = obey(engine, "read adapters", adapters=sources)
    return refusal or obey(engine, "keep adapters", adapters=sources)


def ask(llm, prompt, adapter=None, tokens=12):
    settings = dict(max_tokens=tokens, temperature=0, logprobs=True, ignore_eos=True)
    return llm.generate(prompt, adapter=adapter, **settings)
