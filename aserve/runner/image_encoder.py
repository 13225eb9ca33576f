"""Run the vision tower as step plans say, and keep the embeddings until they say to drop them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from aserve.core.images import Encoding, Image
from aserve.runner.graphs import Graphs
from aserve.vision.tower import Inputs, State, Tower

# An image that is not cut into tiles is padded to one of these numbers of patches. A layer of a
# larger one takes the GPU longer than its launches take the host, and so needs no graph.
_PADDED_SIZES = (*range(256, 2048, 256), *range(2048, 4096, 512), *range(4096, 8193, 1024))


class ImageEncoder:
    """Each layer has a graph for each size, since a step may end after any layer.

    One image is encoded at a time, so all graphs work in place on the same buffers.
    """

    def __init__(self, tower: Tower, graphs: Graphs | None) -> None:
        self._tower, self._graphs = tower, graphs
        self._embeddings: dict[str, Tensor] = {}  # by digest
        self._sizes: list[int] = []  # that have graphs, in patches
        self._buffers: State = []
        self._bounds = torch.zeros(2, dtype=torch.int32, device=tower.device)
        # Of the image that is under way. The size is its graphs', or 0 if it runs without.
        self._digest, self._size = "", 0
        self._inputs: Inputs = {}
        self._state: State = []

    def run(self, encodings: list[Encoding]) -> dict[str, Tensor]:
        """Returns all the embeddings that are kept, for the caller to read and to evict."""
        tower = self._tower
        for encoding in encodings:
            if encoding.image is not None:
                self._begin(encoding.image)
            for layer in range(encoding.first_layer, encoding.end_layer):
                if self._graphs is not None and self._size:
                    self._graphs.replay(("encoder", self._size, layer))
                else:
                    self._state[0] = tower.layer(layer, self._state)
            if encoding.end_layer == len(tower.layers):
                self._embeddings[self._digest] = tower.finish(self._state[0], self._inputs)
                self._inputs, self._state = {}, []
        return self._embeddings

    def run_dummy_image(self) -> None:
        """The largest, through one layer, which takes as much memory as all do."""
        tower = self._tower
        if tower.device.type == "cuda":
            inputs = tower.read(tower.support.largest)
            tower.finish(tower.layer(0, tower.begin(inputs)), inputs)

    def capture(self, progress: Callable[[str, int, int], None]) -> None:
        tower = self._tower
        if self._graphs is None or not tower.graphable:
            return
        state = tower.begin(tower.read(tower.support.largest))
        most = state[0].shape[:2].numel()
        if tower.tile:
            sizes = [*range(tower.tile, most + 1, tower.tile)]
        else:  # the largest image is square, and one of another shape may have a few patches more
            sizes = [size for size in _PADDED_SIZES if size < 1.25 * most + _PADDED_SIZES[0]]
        if not self._buffers:  # the first sleep captures again, once it has moved them
            self._buffers = [each.new_zeros(sizes[-1], each.shape[-1]) for each in state]
        del state
        for done, size in enumerate(reversed(sizes), 1):
            self._bounds[1].fill_(size)
            self._layer_in_place(size, 0)  # libraries choose their kernels at a size's first call
            for layer in range(len(tower.layers)):
                key = "encoder", size, layer
                self._graphs.capture(key, partial(self._layer_in_place, size, layer))
            progress("encoder graphs", done, len(sizes))
        self._sizes = sizes

    def _begin(self, image: Image) -> None:
        inputs = self._tower.read(image)
        self._digest, self._state = image.digest, self._tower.begin(inputs)
        self._inputs = {name: each for name, each in inputs.items() if name != "pixel_values"}
        patches = self._state[0].shape[:2].numel()
        self._size = next((size for size in self._sizes if size >= patches), 0)
        if self._size:
            self._bounds[1].fill_(patches)
            for index, (buffer, own) in enumerate(zip(self._buffers, self._state, strict=True)):
                buffer[patches : self._size].zero_()
                self._state[index] = buffer[:patches].view_as(own).copy_(own)

    def _layer_in_place(self, size: int, layer: int) -> None:
        tower = self._tower
        state = [each[:size].unflatten(0, (-1, tower.tile or size)) for each in self._buffers]
        tower.bounds = None if tower.tile else self._bounds
        try:
            state[0].copy_(tower.layer(layer, state))
        finally:
            tower.bounds = None
