"""The errors that reach users. Each message says what is wrong and, where it can, what to do."""


class StartupError(RuntimeError):
    """The model cannot be served as asked."""


class EngineError(RuntimeError):
    """The ranks failed, or were closed, while a request needed them."""


class Overloaded(EngineError):
    """There will be room for the request once others have ended."""


class RequestError(ValueError):
    """A request was refused before it reached a rank."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class PromptTooLong(RequestError):
    """Clients such as LiteLLM recognize this error by the words of its second sentence."""

    def __init__(self, tokens: int, limit: int, *, exact: bool = True) -> None:
        super().__init__(
            f"The prompt has {'' if exact else 'more than '}{tokens} tokens, which leaves no room "
            f"for a reply. This model's maximum context length is {limit} tokens. Shorten it.",
            "prompt",
            "context_length_exceeded",
        )
        self.tokens = tokens
        self.limit = limit

    def __reduce__(self) -> tuple[type["PromptTooLong"], tuple[int, int]]:
        """Keep the error picklable, so that it can leave a `multiprocessing` worker."""
        return PromptTooLong, (self.tokens, self.limit)
