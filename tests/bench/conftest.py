import pytest

from aserve.bench import gsm8k_files
from tests.bench.servers import mock_server


@pytest.fixture
async def mock():
    async with mock_server() as server:
        yield server


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    monkeypatch.setattr(gsm8k_files, "SOURCE", (tmp_path / "source").as_uri())
    monkeypatch.setattr(gsm8k_files, "CACHE", tmp_path / "cache")
    monkeypatch.delenv("ASERVE_API_KEY", raising=False)
