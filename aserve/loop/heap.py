"""Keeping the collector out of a rank's way, and giving a model's memory back to the system."""

import ctypes
import gc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_M_ARENA_MAX = -8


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
        gc.freeze()
        gc.enable()


def settle() -> None:
    """Freeze the heap: a full garbage collection would walk every tensor and stall a step."""
    gc.collect()
    gc.freeze()


def give_back() -> None:
    gc.unfreeze()
    settle()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
