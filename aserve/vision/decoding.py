"""From what a request holds to an RGB image. A `ValueError` continues "The image ..."."""

import base64
import io
import pickle
from urllib.parse import unquote_to_bytes

from PIL import Image, UnidentifiedImageError
from transformers.image_utils import load_image

from aserve.core.images import MAX_ASPECT_RATIO, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, SourceKind

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_STANDARD = bytes.maketrans(b"-_", b"+/")
Image.MAX_IMAGE_PIXELS = None  # Pillow's limit is above ours, and its error names no size


def decode(kind: SourceKind, data: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    if kind == "pillow":  # pickled by `LLM.chat`, and never a request's bytes
        image = pickle.loads(data)
    else:
        image = _open(_payload(data) if kind == "base64" else data)
    width, height = image.size
    if width * height > MAX_IMAGE_PIXELS:
        raise ValueError(f"has {width} x {height} pixels, and the limit is {MAX_IMAGE_PIXELS:,}")
    if not 0 < max(image.size) < MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"has {width} x {height} pixels, but no side may be {MAX_ASPECT_RATIO} times the other"
        )
    try:
        return load_image(image)
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise ValueError(f"is cut off or corrupt ({error})") from None


def _payload(text: bytes) -> bytes:
    try:  # clients break lines, drop the padding and use either alphabet
        return base64.b64decode(unquote_to_bytes(text).translate(_STANDARD) + b"==")
    except ValueError:
        raise ValueError("is not valid base64") from None


def _open(data: bytes) -> Image.Image:
    """This reads only the header."""
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise ValueError("is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:
        raise ValueError(f"is cut off or corrupt ({error})") from None
