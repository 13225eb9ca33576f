"""A model's garbage cycles are freed when it unloads, whether or not it was frozen."""

import subprocess
import sys

# In a process of its own, since the tests' process freezes its heap too.
LOADS = """
import gc, weakref
from aserve.loop import heap

class Model:
    def __init__(self, parts):
        self.parts, self.cycle = [[] for _ in range(parts)], self

def serve(model):
    heap.settle()
    frozen = not any(each is model for each in gc.get_objects())
    heap.thaw()
    return weakref.ref(model), frozen, gc.get_freeze_count() == 0

heap.without_collections(lambda: None)
imports = [[] for _ in range(50_000)]
for parts in 10, 10, 50_000, 10:
    model, frozen, thawed = serve(Model(parts))
    heap.give_back()
    print(model() is None, frozen, thawed)
"""


def test_only_a_large_heap_is_frozen_and_thawed():
    run = subprocess.run([sys.executable, "-c", LOADS], capture_output=True, text=True, timeout=60)
    large, small = "True True True", "True False False"
    assert run.stdout.splitlines() == [large, small, large, small], run.stderr
