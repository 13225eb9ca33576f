"""`LLM`: a model served to the program that made it."""

import asyncio
import atexit
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

from aserve.core.convert import ListOf, convert, from_keywords, plain
from aserve.core.errors import RequestError
from aserve.core.options import Options
from aserve.llm.engine import Engine
from aserve.llm.futures import await_future
from aserve.llm.host import EngineHost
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
        weakref.finalize(self, self._host.close)
        # Ahead of every finalizer, or the ranks' own could end them first, which reads as a fault.
        atexit.register(self._host.close)

    def generate(self, prompt: str | Sequence[int], **sampling: Any) -> Stream:
        """Continue a text, or a list of token ids."""
        params = params_from_keywords(sampling)
        if not isinstance(prompt, str):
            prompt = convert(plain(prompt, "prompt"), ListOf[int], "prompt")
        return self._request(lambda preparer: preparer.completion(prompt, params))

    def chat(self, messages: Sequence[Any], **sampling: Any) -> Stream:
        """Answer a conversation in OpenAI's form. Also takes `tools` and `tool_choice`."""
        fields = {name: sampling.pop(name) for name in Chat.model_fields if name in sampling}
        chat = from_keywords(fields | {"messages": messages}, Chat, "field")
        params = params_from_keywords(sampling)
        return self._request(lambda preparer: preparer.chat(chat, params))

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

    def _request(self, prepare: Callable[[Preparer], Job]) -> Stream:
        ticket = Ticket(self._host)
        if self._host.started.done() or asyncio._get_running_loop() is None:
            ticket.submit(prepare)
            ticket.reply.result()  # a refusal is raised here
        else:  # the caller's loop must not wait for the ranks, so the stream does
            self._host.started.add_done_callback(lambda _: ticket.submit(prepare))
        return Stream(ticket, self)
