"""Weight formats: how a linear's weights are stored, sharded and multiplied."""

from aserve.layers.formats.base import WeightFormat
from aserve.layers.formats.fp8 import BlockFp8, Fp8
from aserve.layers.formats.int4 import Int4
from aserve.layers.formats.mxfp4 import Mxfp4
from aserve.layers.formats.nvfp4 import Nvfp4
from aserve.layers.formats.plain import Plain

# The loader takes the first that recognizes a weight's tensors, so the more specific come first.
FORMATS: dict[str, WeightFormat] = {
    each.name: each for each in (Mxfp4(), Int4(), Nvfp4(), BlockFp8(), Fp8(), Plain())
}
