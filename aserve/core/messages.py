"""What the frontend and rank 0 say to each other."""

from typing import Literal

from msgspec import Struct

from aserve.core.adapters import AdapterSource
from aserve.core.capacity import Capacity
from aserve.core.drafter_source import DrafterSource
from aserve.core.images import Image, ImageSpan, ImageSupport
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options
from aserve.core.pooling import InputSpan, PoolingConfig
from aserve.core.sampling import Sampling
from aserve.core.steps import Alternatives, PromptScores

FinishReason = Literal["stop", "length"]


class Load(Struct, tag=True, kw_only=True):
    model: str  # as the user named it
    folder: str  # where the frontend found or put its files
    tokenizer: str | None = None  # the folder that has it, if that is another
    config: ModelConfig
    options: Options  # of one replica: its `dp` counts only the groups that share their experts
    tokenizer_size: int  # ids from here up are padding, and are never sampled
    # Replicas run apart, each under its own launcher, but divide a host's GPUs, cores and memory.
    replica: int = 0
    replicas: int = 1
    drafter: DrafterSource | None = None
    pooling: PoolingConfig | None = None  # for a model that embeds or reranks
    images: ImageSupport | None = None  # for a model that is to take them
    offline: bool = False  # for a batch file, whose length must not decide the memory in use
    adapters: list[AdapterSource] = []
    weights: str | None = None  # after an update: the folder whose weights replace `folder`'s
    hurried: bool = False  # streams wait for these ranks, which put off what they can


class Submit(Struct, tag=True):
    id: int
    tokens: list[int]  # the prompt, then any tokens of the reply that the frontend already has
    prompt_length: int
    sampling: Sampling
    group: int = 0  # the data-parallel group that is to run it, within the replica
    spans: list[InputSpan] = []  # for a pooling model: the inputs that `tokens` holds
    images: dict[str, Image] = {}  # by digest
    image_spans: list[ImageSpan] = []  # in order


class Abort(Struct, tag=True):
    """Harmless for a request that has ended. Nothing acknowledges it."""

    id: int
    group: int = 0


class Command(Struct, tag=True):
    """A change to a model that serves. Every rank makes it between two steps, and says `Done`."""

    action: Literal[
        "settle",  # nothing, once the scheduler has no request and no step in flight
        "forget prefixes",
        "read adapters",  # into host memory. Nothing uses them before they are kept
        "keep adapters",  # and free all others
        "check weights",
        "update weights",
        "prepare to sleep",
        "sleep",
        "wake up",
    ]
    folder: str = ""
    adapters: list[AdapterSource] = []


class Done(Struct, tag=True):
    refusal: str = ""  # why the rank has left everything as it was


class Progress(Struct, tag=True):
    phase: str
    done: int
    total: int


class RankInfo(Struct, kw_only=True):
    rank: int
    pid: int
    host: str
    layers: tuple[int, int]  # first, and one past the last
    path: dict[str, str]  # what runs there: device, dtype, kernels, graphs and so on


class Ready(Struct, tag=True, kw_only=True):
    capacity: Capacity
    ranks: list[RankInfo]
    phase_seconds: dict[str, float]
    warnings: list[str] = []  # for the frontend to log


class Counters(Struct, kw_only=True):
    running: int = 0
    waiting: int = 0
    free_pages: int = 0  # includes pages that only the prefix index holds
    steps: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0  # that were verified
    accepted_tokens: int = 0
    encoded_images: int = 0


class Output(Struct, tag=True, kw_only=True):
    """All that one step produced. Also sent, without tokens, when only the counters moved."""

    # Parallel lists, one entry a token. A stop token is the last of its request.
    ids: list[int] = []
    tokens: list[int] = []
    logprobs: list[float] = []
    alternatives: dict[int, Alternatives] = {}  # by index into the lists above
    admitted: list[int] = []  # the requests for which this was the first step
    # By request id. The first two arrive no later than the request's first token.
    cached_tokens: dict[int, int] = {}  # prompt tokens that the prefix cache supplied, if any
    prompt_scores: dict[int, PromptScores] = {}  # in order, and each position once
    finished: dict[int, FinishReason] = {}
    failed: dict[int, str] = {}
    vectors: dict[int, bytes] = {}  # a pooling model's results, which end their requests
    counters: Counters  # of its group alone
    group: int = 0


class Unload(Struct, tag=True):
    """Free the model, loaded or not. The ranks stay, and say nothing after `Unloaded`."""


class Unloaded(Struct, tag=True):
    pass


class Failed(Struct, tag=True, kw_only=True):
    rank: int
    reason: str
    traceback: str = ""  # none for a refusal, which leaves the rank fit for another model


class Span(Struct, array_like=True):
    """A stretch of a rank's timeline, in seconds of its host's clock."""

    name: str
    step: int | None
    start: float
    seconds: float
    waiter: bool = False  # on the thread that waits for the GPU, which overlaps the device thread


class Report(Struct, tag=True, kw_only=True):
    """A rank's heartbeat, sent by its loop whatever its device thread is doing."""

    rank: int
    pid: int
    activity: str  # empty when nothing is asked of the rank
    activity_seconds: float
    advanced: bool  # since its last report
    busy_seconds: float
    stacks: str = ""  # once it has stood still for a while
    spans: list[Span] = []


ToRanks = Load | Submit | Abort | Command | Unload
ToFrontend = Progress | Ready | Output | Report | Failed | Done | Unloaded


def report_period(options: Options) -> float:
    return min(0.5, options.stall_timeout / 8)
