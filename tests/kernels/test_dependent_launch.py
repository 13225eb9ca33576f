import random

import pytest

from aserve.kernels import dependent_launch
from tests.engine import Engine


@pytest.mark.gpu
def test_dependent_launch_changes_no_bit(checkpoint, monkeypatch):
    """A kernel that ran ahead of its input would race silently."""
    folder = checkpoint("qwen3", head_dim=128, hidden_size=1024, intermediate_size=4096)
    rng, runs = random.Random(0), []
    prompts = [rng.choices(range(3, 259), k=length) for length in (600, 3, 40)]
    for since in dependent_launch.SINCE, (99, 0):
        monkeypatch.setattr(dependent_launch, "SINCE", since)
        with Engine(folder, device="cuda", dtype="bfloat16", kv_cache_tokens=4096) as engine:
            steps = prompts, prompts[1:2]  # a lone token's GEMVs load before they wait
            runs.append([engine.generate(each, max_tokens=400, temperature=1.0) for each in steps])
    assert runs[0] == runs[1]
