"""The scheduler and a runner in the test's own process, and transformers to hold them against."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from unittest import mock

import torch

from aserve.core.drafter_files import find_drafter
from aserve.core.messages import Load, Submit
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.core.sampling import Sampling
from aserve.runner.device import choose_device
from aserve.runner.runner import Runner
from aserve.sched.scheduler import Scheduler


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    alternatives: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached: int = 0
    last_step: int = field(default=0, compare=False)
    failure: str | None = None


class Engine:
    def __init__(self, folder, tokenizer_size=None, images=None, **options):
        options = Options(**{"device": "cpu", "dtype": "float32"} | options)
        config = read_model_config(folder, options.model_impl)
        load = Load(
            model=str(folder),
            folder=str(folder),
            config=config,
            options=options,
            tokenizer_size=tokenizer_size or config.vocab_size,
            drafter=find_drafter(options, folder, config),
            images=images,
        )
        self.runner = Runner(load, 0, choose_device(options))
        try:
            self.capacity = self.runner.start(self.runner.measure())
        except BaseException:
            self.runner.close()
            raise
        self.scheduler = Scheduler(self.capacity)
        self.plans = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.runner.close()

    def generate(self, prompts, **sampling):
        return self.run([(prompt, sampling) for prompt in prompts])

    def run(self, requests):
        """Each is a prompt, its sampling and, if it has images, those fields of its `Submit`."""
        for id, (prompt, sampling, *more) in enumerate(requests):
            sampling = Sampling(**{"max_tokens": 12, "temperature": 0.0} | sampling)
            self.scheduler.submit(Submit(id, list(prompt), len(prompt), sampling, **dict(*more)))
        replies, pending = defaultdict(Reply), deque()
        while not self.scheduler.idle:
            while plan := self.scheduler.plan():
                self.plans.append(plan)
                pending.append(self.runner.executor.launch(plan))
            output = self.scheduler.retire(pending.popleft().wait())
            for index, id in enumerate(output.ids):
                replies[id].last_step = output.counters.steps
                replies[id].tokens.append(output.tokens[index])
                replies[id].logprobs.append(output.logprobs[index])
                replies[id].alternatives.append(output.alternatives.get(index))
            for id, scores in output.prompt_scores.items():
                replies[id].prompt_logprobs += scores.logprobs
            for id, count in output.cached_tokens.items():
                replies[id].cached = count
            for id, reason in output.failed.items():
                replies[id].failure = reason
        return [replies[id] for id in range(len(requests))]


class Oracle:
    def __init__(self, folder, dtype=torch.float32, device="cpu"):
        from transformers import AutoModelForCausalLM

        # Seeing a GPU, transformers would keep FP8 weights as they are, and download kernels.
        with mock.patch("torch.cuda.is_available", return_value=False):
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self.model = model.to(device)
        if self.model.config.model_type == "gemma2":  # SDPA would leave out the soft cap
            self.model.set_attn_implementation("eager")

    @torch.no_grad()
    def logprobs(self, tokens):
        """A line for each token but the first: what the model expected in its place."""
        ids = torch.tensor([tokens[:-1]], device=self.model.device)
        return self.model(ids).logits[0].float().log_softmax(-1)

    def scores(self, tokens):
        lines = self.logprobs(tokens)
        return lines[range(len(lines)), tokens[1:]].cpu()

    def check_greedy(self, prompt, reply):
        """Each token is transformers' own choice, unless its two best were within 1e-3."""
        assert reply.tokens and reply.failure is None
        lines = self.logprobs(prompt + reply.tokens)[len(prompt) - 1 :].cpu()
        chosen = lines[range(len(lines)), reply.tokens]
        assert (lines.max(-1).values - chosen).max() <= 1e-3
        assert (chosen - torch.tensor(reply.logprobs)).abs().max() <= 1e-3
