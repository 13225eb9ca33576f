"""The errors that reach users. Each message says what is wrong and, where it can, what to do."""


class StartupError(RuntimeError):
    """The model cannot be served as asked."""


class EngineError(RuntimeError):
    """The ranks failed, or were closed, while a request needed them."""


class RequestError(ValueError):
    """A request was refused before it reached a rank."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
