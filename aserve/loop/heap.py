"""Keeping the collector out of a rank's way, and giving a model's memory back to the system."""

import ctypes
import gc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_M_ARENA_MAX = -8
_FEW_OBJECTS = 20_000  # a full collection walks this many in about two milliseconds
_model_may_be_frozen = False


def use_one_arena() -> None:
    """Call before any thread starts. glibc cannot be made to give back the end of other arenas."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def without_collections(importer: Callable[[], T]) -> T:
    """Importing torch makes a great many objects that live for ever, and next to no garbage."""
    gc.disable()
    try:
        return importer()
    finally:
        _freeze()
        gc.enable()


def settle() -> None:
    """Freeze a large heap: a full garbage collection would walk every tensor and stall a step."""
    gc.collect()
    if len(gc.get_objects()) > _FEW_OBJECTS:
        _freeze()


def thaw() -> None:
    """Let the collector free the model. That costs a walk over all of torch, so only if needed."""
    if _model_may_be_frozen:
        gc.unfreeze()


def give_back() -> None:
    global _model_may_be_frozen
    settle()
    _model_may_be_frozen = False
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _freeze() -> None:
    global _model_may_be_frozen
    gc.freeze()
    _model_may_be_frozen = True
