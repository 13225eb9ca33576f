"""`LLM`: a model served to the program that made it."""

import asyncio
import atexit
import os
import weakref
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, Self

from aserve.core.convert import ListOf, convert, from_keywords, plain
from aserve.core.errors import RequestError
from aserve.core.logs import configure_logs
from aserve.core.options import Options
from aserve.llm.batch import Batch, naming_item
from aserve.llm.engine import Engine
from aserve.llm.futures import await_future
from aserve.llm.host import EngineHost
from aserve.llm.image_sources import chat_from_python
from aserve.llm.params import params_from_keywords
from aserve.llm.pooled import Pooled
from aserve.llm.pooling import EmbedParams, PoolingJob, RerankParams, Texts
from aserve.llm.prepare import Job, Preparer
from aserve.llm.stream import Stream, Ticket
from aserve.text.chat import Chat
from aserve.workers.external import join_launcher
from aserve.workers.pool import Workers

_ALIASES = {
    "tensor_parallel_size": "tp",
    "pipeline_parallel_size": "pp",
    "data_parallel_size": "dp",
}
_IMAGE_THREADS = ThreadPoolExecutor(32, "aserve-prepare-images")  # they start when first needed


class LLM:
    """A model, named as on the Hugging Face hub or by its folder, and the ranks that run it.

    The ranks start in the background. `with`, `async with` or the first request waits for them.
    An `LLM` may be used from any thread or event loop, and batches whatever is asked at once.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, workers: Workers | None = None, **options: Any
    ) -> None:
        if workers is not None and not isinstance(workers, Workers):
            raise RequestError("workers takes a Workers pool. To choose a size, set tp, pp or dp.")
        for alias, name in _ALIASES.items():
            if alias in options and options.setdefault(name, options[alias]) != options.pop(alias):
                raise RequestError(f"{alias} is another name for {name}, and they differ.", alias)
        checked = from_keywords(options, Options, "option")
        configure_logs(checked.log_level, checked.log_format)
        if checked.ranks > 1:
            join_launcher()
        self._run(Engine(os.fspath(model), checked, workers))

    @classmethod
    def _over(cls, engine: Engine) -> Self:
        """For aserve's own commands, which watch the engine while it starts."""
        llm = cls.__new__(cls)
        llm._run(engine)
        return llm

    def _run(self, engine: Engine) -> None:
        self._host = EngineHost(engine)
        self._batches: set[Future[None]] = set()
        weakref.finalize(self, self._host.close)
        # Ahead of every finalizer, or the ranks' own could end them first, which reads as a fault.
        atexit.register(self._host.close)

    def generate(self, prompt: str | Sequence[int], **sampling: Any) -> Stream:
        """Continue a text, or a list of token ids."""
        return self._request(_completion(prompt, sampling))

    def chat(self, messages: Sequence[Any], **sampling: Any) -> Stream:
        """Answer a conversation in OpenAI's form. Also takes `tools` and `tool_choice`.

        An image is an `image_url` part, or `{"type": "image", "image": a Pillow image or a path}`.
        """
        prepare, has_images = _chat(messages, sampling)
        return self._request(prepare, slow=has_images)

    def batch(self, prompts_or_conversations: Iterable[Any], **sampling: Any) -> Batch:
        """One `Completion` for each, in order. An item is what `generate` or `chat` takes."""
        if isinstance(prompts_or_conversations, str | Mapping):
            raise RequestError("batch takes a list of prompts or of conversations.")
        items = []
        for index, item in enumerate(prompts_or_conversations):
            with naming_item(index):
                if isinstance(item, Mapping):
                    raise RequestError("Each conversation must be a list of messages.")
                first = item[0] if isinstance(item, list | tuple) and item else None
                is_chat = isinstance(first, Mapping) or hasattr(first, "role")
                items.append(_chat(item, sampling)[0] if is_chat else _completion(item, sampling))
        return Batch(self._host, self, items, self._batches)

    def embed(
        self, texts: str | Sequence[str] | Sequence[Sequence[int]], **params: Any
    ) -> Pooled[list[list[float]]]:
        """One vector for each text, or for each list of token ids."""
        checked = from_keywords(params, EmbedParams, "parameter")
        kind: Any = Texts
        inputs = convert(plain(texts, "texts"), kind, "texts")
        return Pooled(
            self._host,
            self,
            lambda preparer: preparer.embed(inputs, checked, "texts"),
            lambda job: [vector.tolist() for vector in job.vectors()],
        )

    def rerank(self, query: str, documents: Sequence[str], **params: Any) -> Pooled[list[float]]:
        """One score for each document, in the documents' order. Higher is more relevant."""
        checked = from_keywords(params, RerankParams, "parameter")
        query = convert(query, str, "query")
        texts = convert(plain(documents, "documents"), ListOf[str], "documents")
        return Pooled(
            self._host,
            self,
            lambda preparer: preparer.rerank(query, texts, checked),
            PoolingJob.scores,
        )

    def load_adapter(self, name: str, folder: str | os.PathLike[str]) -> None:
        """Serve a PEFT LoRA adapter as `adapter=name`, in place of any that has this name."""
        self._change(self._host.engine.admin.load_adapter, name=name, folder=folder)

    def unload_adapter(self, name: str) -> None:
        """Requests that are using it finish with it."""
        self._change(self._host.engine.admin.unload_adapter, name=name)

    def update_weights(self, folder: str | os.PathLike[str]) -> None:
        """Take another checkpoint's weights. Open requests finish first, and new ones wait."""
        self._wait_for_batches()
        self._change(self._host.engine.admin.update_weights, folder=folder)

    def sleep(self) -> None:
        """Let open requests finish, and give back the device's memory until `wake_up`."""
        self._wait_for_batches()
        self._change(self._host.engine.admin.sleep)

    def wake_up(self) -> None:
        self._change(self._host.engine.admin.wake_up)

    def reset_prefix_cache(self) -> None:
        """Later requests reuse nothing that earlier ones computed."""
        self._change(self._host.engine.admin.reset_prefix_cache)

    def status(self) -> dict[str, Any]:
        """The ranks, the queue and the cache, as the server's `/status` reports them."""
        return self._host.engine.status()

    def close(self) -> None:
        """End open requests and free everything. Harmless twice."""
        self._host.close()

    def __enter__(self) -> Self:
        try:
            self._host.started.result()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await await_future(self._host.started)
        except BaseException:
            await asyncio.to_thread(self.close)
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def _wait_for_batches(self) -> None:
        """The engine gets a batch's items in turns, so it would take the rest for new requests."""
        self._host.refuse_fork()
        wait(self._batches.copy())

    def _change(self, change: Callable[..., Coroutine[None, None, None]], **texts: object) -> None:
        checked = [convert(plain(text, name), str, name) for name, text in texts.items()]
        self._host.started.result()
        self._host.spawn(partial(change, *checked)).result()

    def _request(self, prepare: Callable[[Preparer], Job], *, slow: bool = False) -> Stream:
        self._host.refuse_fork()
        ticket, in_loop = Ticket(self._host), asyncio._get_running_loop() is not None
        if slow and in_loop:  # the caller's loop must not wait for its images
            _IMAGE_THREADS.submit(ticket.submit, prepare)
        elif self._host.started.done() or not in_loop:
            ticket.submit(prepare)
            ticket.reply.result()  # a refusal is raised here
        else:  # the caller's loop must not wait for the ranks, so the stream does
            self._host.started.add_done_callback(lambda _: ticket.submit(prepare))
        return Stream(ticket, self)


def _completion(prompt: str | Sequence[int], sampling: dict[str, Any]) -> Callable[[Preparer], Job]:
    params = params_from_keywords(sampling)
    if not isinstance(prompt, str):
        prompt = convert(plain(prompt, "prompt"), ListOf[int], "prompt")
    return lambda preparer: preparer.completion(prompt, params)


def _chat(
    messages: Sequence[Any], keywords: dict[str, Any]
) -> tuple[Callable[[Preparer], Job], bool]:
    """Also says whether the conversation has images."""
    sampling = dict(keywords)
    fields = {name: sampling.pop(name) for name in Chat.model_fields if name in sampling}
    chat, params = chat_from_python(messages, fields), params_from_keywords(sampling)
    return lambda preparer: preparer.chat(chat, params), chat.has_images()
