"""The notebooks, and interrupts, in real kernels. Run it by name: plain `pytest` passes it over."""

import time

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from tests.chat_model import capital_of_france
from tests.checkpoints import SMOLLM
from tests.docs.pages import ROOT

# What each must print, and how many plots it draws.
NOTEBOOKS = {
    "1_streaming": (["Rome", "64 at once", "City(name='Tokyo'"], 0),
    "2_pipeline": (["rank 2: layers", "Restarts: 1. The same reply: True."], 2),
    "3_swapping_models": (["MoE   loaded", "Paris", "2 processes served all 4 models."], 1),
    "4_images": ([" Stop", "It is red.", "Images encoded: 1", "green: Green."], 1),
}
WAITS = {
    "async for": "async for token in stream:\n    pass",
    "await": "await stream",
    "for": "for token in stream:\n    pass",
    "the body of a for": "for token in stream:\n    time.sleep(60)",
    "result": "stream.result()",
}


@pytest.mark.timeout(1200)  # the first run downloads the models
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_shows_what_it_says(path, smollm):
    source = path.read_text().replace(SMOLLM, str(smollm))
    notebook = NotebookClient(nbformat.reads(source, as_version=4), timeout=900).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(each.get("text") or each["data"]["text/plain"] for each in outputs)
    phrases, plots = NOTEBOOKS[path.stem]
    assert all(phrase in text for phrase in phrases), text
    if path.stem == "1_streaming":
        assert capital_of_france(smollm) in text
    assert sum("image/png" in each.get("data", {}) for each in outputs) == plots


def run(client, code):
    reply = client.execute(code, reply=True, timeout=120)["content"]
    assert reply["status"] == "ok", reply


@pytest.fixture(scope="module")
def kernel(smollm):
    manager, client = start_new_kernel()
    try:
        run(client, f"import time, aserve\nllm = aserve.LLM({str(smollm)!r}, pp=2, device='cpu')")
        run(client, "await llm.generate('Hello', max_tokens=1)")
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("wait", WAITS)
def test_an_interrupt_aborts_the_request_and_leaves_the_llm_usable(kernel, wait):
    manager, client = kernel
    cell = f"stream = llm.generate('Hello', ignore_eos=True)\n{WAITS[wait]}"
    client.execute(cell, stop_on_error=False)
    time.sleep(1.5)
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=10)["content"]["status"] == "error"
    run(client, "question = {'role': 'user', 'content': 'What is the capital of France?'}")
    run(client, "reply = await llm.chat([question], max_tokens=12, top_k=1)")
    run(client, "assert 'Paris' in reply.text, reply")
    run(client, "status = llm.status()")
    run(client, "assert status['running'] == status['waiting'] == status['restarts'] == 0, status")
    run(client, "assert stream.result().finish_reason == 'abort' and stream.result().token_ids")
