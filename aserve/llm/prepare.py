"""Turn what a user asked for into a job that the ranks can trust."""

import random
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from aserve.core.checkpoint import read_settings
from aserve.core.convert import convert
from aserve.core.errors import PromptTooLong, RequestError, StartupError
from aserve.core.images import ImageSpan
from aserve.core.json_options import read_object
from aserve.core.model_config import nested_config
from aserve.core.options import Count, Options
from aserve.core.sampling import Sampling
from aserve.llm.adapters import AdapterRegistry
from aserve.llm.image_workers import Processed
from aserve.llm.images import ChatPrompt, Images
from aserve.llm.params import ModelDefaults, Params
from aserve.llm.restrictions import restrict
from aserve.llm.truncation import truncate
from aserve.text.chat import Chat
from aserve.text.chat_format import ChatFormat
from aserve.text.dialects import JSON_LIST
from aserve.text.grammar import GrammarSpec, ResponseFormat, TextFormat, json_schema_of
from aserve.text.grammar_compiler import GrammarCompiler
from aserve.text.markup import Markup
from aserve.text.template import read_special_tokens
from aserve.text.tokenizer import Tokenizer

_DEFAULTED = tuple(ModelDefaults.model_fields)
_Limit: Any = Count | None
_SEEDS = 1 << 64
_SEED_STRIDE = 0x9E3779B97F4A7C15  # so that the choices of seeds 7 and 8 share no sample


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """The one inner request, behind every route and method."""

    prompt: list[int]
    sampling: Sampling
    stops: tuple[str, ...] = ()
    hidden: frozenset[int] = frozenset()  # special tokens that give no text
    markup: Markup | None = None
    keeps_stop: bool = False  # the text ends with the stop string or token, not before it
    opens_turn: bool = False  # the reply begins a text, so no space comes before its first word
    logprobs: bool = False
    prompt_only: bool = False  # ranks always sample, so one token is made and dropped
    images: tuple[Processed, ...] = ()
    image_spans: tuple[ImageSpan, ...] = ()

    def distinct_prompt(self) -> list[int]:
        """With other numbers for each image's tokens, as the prefix cache tells them apart."""
        prompt = [*self.prompt] if self.image_spans else self.prompt
        for span in self.image_spans:
            prompt[span.start : span.end] = [hash(span.digest)] * (span.end - span.start)
        return prompt

    def choice(self, index: int) -> "Job":
        """The same job with another sample. Only the first choice scores the prompt."""
        seed = (self.sampling.seed + index * _SEED_STRIDE) % _SEEDS
        sampling = msgspec.structs.replace(self.sampling, seed=seed, prompt_logprobs=None)
        return replace(self, sampling=sampling)


class Preparer:
    """Its methods may run on any thread, and raise `RequestError` for whatever ranks could not."""

    def __init__(self, folder: Path, vocab_size: int, options: Options | None = None) -> None:
        options = options or Options()
        self.tokenizer = Tokenizer(folder)
        variables = read_object("chat_template_kwargs", options.default_chat_template_kwargs)
        self.chat_format = ChatFormat(folder, self.tokenizer.special_texts, variables)
        if options.chat_template and self.chat_format.fault:
            raise StartupError(self.chat_format.fault)
        self._seeds = random.Random(options.seed)
        self.images = Images(self.chat_format, self.tokenizer)
        self._grammars = GrammarCompiler(folder, vocab_size)
        self.vocab_size = vocab_size
        self.window = 0  # known once the ranks have sized their cache
        self.adapters = AdapterRegistry()  # the engine gives it its own
        settings = read_settings(folder / "generation_config.json")
        try:
            defaults = convert(settings, ModelDefaults, strict=False)
            self.defaults = defaults.model_dump(exclude_none=True)
            if settings.get("do_sample") is False:
                self.defaults["temperature"] = 0.0
            self._ends = self._read_ends(folder, settings)
            # A checkpoint's own limit is meant for transformers, and holds only on request.
            asked = options.generation_config or options.override_generation_config
            limit = settings.get("max_new_tokens") if asked else None
            self._longest_reply = convert(limit, _Limit, "max_new_tokens", strict=False)
        except RequestError as error:
            raise StartupError(f"The generation settings in {folder} are faulty. {error}") from None

    def close(self) -> None:
        self._grammars.close()
        self.images.close()

    def completion(self, prompt: str | list[int], params: Params) -> Job:
        return self.completions([prompt], params)[0]

    def completions(self, prompts: Iterable[str | list[int]], params: Params) -> list[Job]:
        grammar = None
        if not isinstance(params.response_format, TextFormat):
            grammar = self._grammars.compile(GrammarSpec(format=params.response_format)).text
        jobs: list[Job] = []
        for prompt in prompts:
            ids = self._prompt_ids(prompt, params, params.add_special_tokens is not False)
            job = self._like(jobs[0], ids, params) if jobs else self._job(ids, params, grammar)
            jobs.append(job)
        return jobs

    def render(
        self, chat: Chat, schema: dict[str, Any] | None, limit: int, salt: str | None = None
    ) -> ChatPrompt:
        """With images it waits for other processes, so no event loop may call it then."""
        if chat.has_images():
            return self.images.render(chat, schema, salt, limit)
        return ChatPrompt(*self.chat_format.render(chat, schema))

    def chat(self, chat: Chat, params: Params) -> Job:
        if params.truncate_prompt_tokens and chat.has_images():
            raise RequestError("A prompt with images cannot be cut.", "truncate_prompt_tokens")
        schema = json_schema_of(params.response_format)
        rendered = self.render(chat, schema, self.window, params.cache_salt)
        text, markup = rendered.text, rendered.markup
        # By default the template writes whatever special tokens the model expects.
        prompt = self._prompt_ids(text, params, params.add_special_tokens is True)
        grammar = None
        if markup.forced or not isinstance(params.response_format, TextFormat):
            grammar, markup = self._chat_grammar(chat, markup, params.response_format)
        opens_turn = not (grammar or markup.continued)
        job = self._job(prompt, params, grammar, None if markup.is_plain else markup, opens_turn)
        if not rendered.images:
            return job
        spans = self.images.locate(rendered, prompt)
        return replace(job, images=rendered.images, image_spans=spans)

    def _chat_grammar(
        self, chat: Chat, markup: Markup, wanted: ResponseFormat
    ) -> tuple[str, Markup]:
        functions = chat.forced_functions() or chat.functions()
        schemas = {function.name: function.parameters or {} for function in functions}
        markup = replace(markup, functions=schemas, constrained=True)
        spec = GrammarSpec(
            format=TextFormat() if markup.forced else wanted,
            markup=markup,
            strict=tuple(function.name for function in functions if function.strict),
            tokens=self.tokenizer.added_in(markup.tags),
        )
        grammar = self._grammars.compile(spec)
        return grammar.text, replace(markup, dialect=JSON_LIST) if grammar.calls_as_json else markup

    def check_ids(self, ids: Collection[int], param: str) -> None:
        for id in (min(ids), max(ids)) if ids else ():
            if not 0 <= id < self.vocab_size:
                raise RequestError(
                    f"{param} holds the token id {id}, and this model's ids run from 0 to "
                    f"{self.vocab_size - 1}.",
                    param,
                )

    def _prompt_ids(self, prompt: str | list[int], params: Params, special: bool) -> list[int]:
        if params.truncate_prompt_tokens:
            prompt = truncate(prompt, params, self.window, self.tokenizer, special)
        elif isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, add_special_tokens=special, limit=self.window)
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if len(prompt) >= self.window:
            raise PromptTooLong(len(prompt), self.window)
        self.check_ids(prompt, "prompt")
        return prompt

    def _job(
        self,
        prompt: list[int],
        params: Params,
        grammar: str | None,
        markup: Markup | None = None,
        opens_turn: bool = False,
    ) -> Job:
        self.check_ids(params.logit_bias, "logit_bias")
        self.check_ids(params.stop_token_ids, "stop_token_ids")
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        return Job(
            prompt=prompt,
            sampling=self._sampling(params, self.window - len(prompt), grammar),
            stops=tuple(stop for stop in stops if stop),
            hidden=self._hidden(markup, stops) if params.skip_special_tokens else frozenset(),
            keeps_stop=params.include_stop_str_in_output,
            opens_turn=opens_turn,
            markup=markup,
            logprobs=params.wants_logprobs,
            prompt_only=params.max_tokens == 0,
        )

    def _like(self, job: Job, prompt: list[int], params: Params) -> Job:
        """A job for another prompt. It shares `job`'s lists of tokens, which may be long."""
        own = self._lengths_and_seed(params, self.window - len(prompt))
        return replace(job, prompt=prompt, sampling=msgspec.structs.replace(job.sampling, **own))

    def _sampling(self, params: Params, room: int, grammar: str | None) -> Sampling:
        if params.max_tokens is not None and params.min_tokens > params.max_tokens:
            raise RequestError("min_tokens is greater than max_tokens.", "min_tokens")
        ends = frozenset() if params.ignore_eos and not grammar else self._ends
        stop_ids = tuple(sorted(ends.union(params.stop_token_ids)))
        if grammar and not stop_ids:
            raise RequestError(
                "This model names no end token, so a format needs stop_token_ids.", "stop_token_ids"
            )
        if grammar and params.min_tokens:
            raise RequestError("min_tokens cannot be combined with a format.", "min_tokens")
        given = {name: getattr(params, name) for name in _DEFAULTED}
        chosen = self.defaults | {name: value for name, value in given.items() if value is not None}
        top_k = chosen.pop("top_k", 0)
        # These are greedy in all but name, and would underflow on the device.
        if chosen.get("temperature", 1) < 1e-5 or chosen.get("top_p", 1) < 1e-6:
            chosen |= {"temperature": 0.0, "top_p": 1.0}
        scores = params.prompt_logprobs
        sampling = Sampling(
            top_k=top_k if 0 < top_k < self.vocab_size else 0,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=params.logit_bias,
            stop_token_ids=stop_ids,
            top_logprobs=params.alternatives,
            prompt_logprobs=None if scores is False else 0 if scores is True else scores,
            grammar=grammar,
            cache_salt=params.cache_salt,
            adapter=self.adapters.id_of(params.adapter),
            **chosen,
            **self._lengths_and_seed(params, room),
        )
        if params.allowed_token_ids or params.bad_words:
            self.check_ids(params.allowed_token_ids, "allowed_token_ids")
            return restrict(sampling, params, self.tokenizer)
        return sampling

    def _lengths_and_seed(self, params: Params, room: int) -> dict[str, Any]:
        """The fields of `Sampling` that may differ between the prompts of one request."""
        room = min(room, self._longest_reply or room)
        max_tokens = room if params.max_tokens is None else min(max(params.max_tokens, 1), room)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed % _SEEDS
        return dict(max_tokens=max_tokens, min_tokens=min(params.min_tokens, max_tokens), seed=seed)

    def _hidden(self, markup: Markup | None, stops: list[str]) -> frozenset[int]:
        """The special tokens, less those that the parser or a stop string has to see."""
        tokenizer = self.tokenizer
        shown = [*tokenizer.added_in(markup.tags).values()] if markup else []
        if joined := "\0".join(stops):
            shown += [id for token, id in tokenizer.special_texts.items() if token in joined]
        return tokenizer.special.difference(shown) if shown else tokenizer.special

    def _read_ends(self, folder: Path, generation: dict[str, Any]) -> frozenset[int]:
        """Every id that any of the checkpoint's files says ends a reply."""
        ends: list[int | None] = []
        config = read_settings(folder / "config.json")
        for settings in (generation, config, nested_config(config) or {}):
            written = settings.get("eos_token_id")
            written = written if isinstance(written, list) else [written]
            ends += convert(written, list[int | None], "eos_token_id", strict=False)
        if token := read_special_tokens(folder).get("eos_token"):
            ends.append(self.tokenizer.id_of(token))
        return frozenset(id for id in ends if id is not None and 0 <= id < self.vocab_size)
