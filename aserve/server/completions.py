"""OpenAI's `/v1/completions`."""

from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag

from aserve.core.convert import ListOf
from aserve.core.errors import RequestError
from aserve.llm.params import Natural
from aserve.llm.prepare import Job
from aserve.llm.reply import Delta, Reply
from aserve.server.bodies import TokenIds
from aserve.server.choices import ChoicesBody, ChoicesTranslation
from aserve.server.wire import encode

MAX_CHOICES = 1024
# Nearly every chunk is one of these, and filling it in is quicker than encoding a dict.
_TEXT_CHUNK = b'%b{"index":%d,"text":%b,"logprobs":null,"finish_reason":null}]}\n\n'


def _prompt_form(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return "text"
    first = prompt[0] if prompt else None
    if isinstance(first, str):
        return "texts"
    return "lists of ids" if isinstance(first, list) else "ids"


class CompletionBody(ChoicesBody):
    prompt: Annotated[
        Annotated[str, Tag("text")]
        | Annotated[TokenIds, Tag("ids")]
        | Annotated[ListOf[str], Field(max_length=MAX_CHOICES), Tag("texts")]
        | Annotated[ListOf[TokenIds], Field(max_length=MAX_CHOICES), Tag("lists of ids")],
        Discriminator(_prompt_form),
    ]
    max_tokens: Natural = 16
    echo: bool = False


class Completions(ChoicesTranslation):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def opening(self, replies: list[Reply]) -> bytes:
        return b""

    def events(self, reply: Reply, delta: Delta) -> bytes:
        text = delta.parts[0][1] if delta.parts else ""
        if self._text_only and delta.start and not delta.ending:
            return _TEXT_CHUNK % (self._head, reply.index, encode(text)) if text else b""
        choice = self._choice(reply, delta.start, delta.end, text)
        details = choice["logprobs"] or self._returns_ids or "prompt_logprobs" in choice
        if choice["text"] or details or delta.ending:
            return self._chunk(reply, choice)
        return b""

    def _prompt_jobs(self, body: CompletionBody) -> list[Job]:
        prompts: Any = (
            [body.prompt] if _prompt_form(body.prompt) in ("text", "ids") else body.prompt
        )
        if len(prompts) * body.n > MAX_CHOICES:
            raise RequestError(f"Prompts times n is over the limit of {MAX_CHOICES}.", "n")
        if body.echo and body.wants_logprobs:
            body.prompt_logprobs = body.alternatives
        self._scores_prompt = body.prompt_logprobs is not False and not body.echo
        jobs = self.preparer.completions(prompts, body)
        decode = self.preparer.tokenizer.decode
        self._echoes = [
            text
            if isinstance(text, str) and not body.truncate_prompt_tokens
            else decode(job.prompt)
            for text, job in (zip(prompts, jobs, strict=True) if body.echo else ())
        ]
        self._offsets: dict[int, int] = {}  # by choice: the characters that logprobs have covered
        return jobs

    def _whole_choice(self, reply: Reply) -> dict[str, Any]:
        while reply.read():
            pass
        text = "".join(piece for _, pieces in reply.blocks for piece in pieces)
        return self._choice(reply, 0, len(reply.generation.tokens), text)

    def _choice(self, reply: Reply, start: int, end: int, text: str) -> dict[str, Any]:
        generation = reply.generation
        choice = {"index": reply.index, "text": text, "logprobs": None}
        choice["finish_reason"] = reply.ending
        if generation.job.logprobs:
            echoed = start == 0 and bool(self._echoes)
            logprobs = self._logprobs.for_completion(generation, start, end, echoed)
            choice["logprobs"] = logprobs | {"text_offset": self._text_offsets(reply, start, end)}
        if self._returns_ids:
            choice["token_ids"] = generation.tokens[start:end]
        if start == 0:
            if self._returns_ids:
                choice["prompt_token_ids"] = generation.job.prompt
            if self._scores_prompt:
                choice["prompt_logprobs"] = self._logprobs.for_prompt(generation)
            if self._echoes:
                choice["text"] = self._echoes[reply.index // self.n] + text
        return choice

    def _text_offsets(self, reply: Reply, start: int, end: int) -> list[int]:
        generation, tokenizer = reply.generation, self.preparer.tokenizer
        offsets, offset = [], self._offsets.get(reply.index, 0)
        if start == 0 and self._echoes:
            echo = self._echoes[reply.index // self.n]
            offsets, offset = tokenizer.offsets(generation.job.prompt, echo), len(echo)
        for id in generation.tokens[start:end]:
            offsets.append(offset)
            offset += tokenizer.width(id)
        self._offsets[reply.index] = offset
        return offsets
