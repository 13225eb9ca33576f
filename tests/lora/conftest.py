import pytest

from tests.lora.adapters import THREE, PeftOracle, write_adapter


@pytest.fixture(scope="session")
def base(checkpoint):
    """Every id of its embedding is in the tokenizer, so that peft's choice can be sampled."""
    return checkpoint("llama", vocab_size=259)


@pytest.fixture(scope="session")
def folders(base, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: write_adapter(base, root / name, seed, safetensors=name != "rs", **settings)
        for seed, (name, settings) in enumerate(THREE.items())
    }


@pytest.fixture(scope="session")
def oracles(base, folders):
    return {name: PeftOracle(base, folders.get(name)) for name in (None, *folders)}
