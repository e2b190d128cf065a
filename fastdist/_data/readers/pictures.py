"""Pictures as pixels of one size, through Pillow."""

import contextlib
import struct
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.reading import is_path
from fastdist._data.sharing import PendingArray
from fastdist._util.files import needed, reason
from fastdist._util.wording import setting

_GREYS = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_SAMPLED, _LONGEST_SIDE = 1000, 64  # for choosing a size
_BITS, _SAMPLES, _PLANAR = 258, 277, 284  # TIFF's tags
# Pillow knows these by their names, but reads them with other programs, or not at all.
_NO_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "PDF", "WMF")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Format(NamedTuple):
    """What every picture is turned into."""

    shape: tuple[int, ...]  # height, width, channels
    depth: int | None  # the bits that white has, to which others are scaled; None leaves each as it is stored

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.depth == 8 else np.float32)


def is_picture(item: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # nobody holds a picture without having imported it
    return pillow is not None and isinstance(item, pillow.Image)


def readable_suffixes() -> list[str]:
    image = needed("PIL.Image", "pillow", "Reading pictures")
    formats = image.registered_extensions().items()
    return sorted(suffix for suffix, name in formats if name in image.OPEN and name not in _NO_PICTURES)


def format_for(files: Sequence[str], side: int | None, notes: list[str]) -> Format:
    """Choose the size, colour and depth for all the pictures from a sample of them."""
    sizes = []
    deep_count = 0
    has_colour = False
    first_with_pages = None
    for path in files[:: len(files) // _SAMPLED + 1]:
        with _opened(path) as picture:
            sizes.append((picture.height, picture.width))
            if _is_deep(picture):
                deep_count += 1
            if picture.mode not in _GREYS:
                has_colour = True
            if first_with_pages is None and getattr(picture, "is_animated", False):
                first_with_pages = path
    if first_with_pages:
        notes.append(f"Only the first page or frame is read of pictures such as {first_with_pages}")
    if side:
        height = width = side
    else:
        median = np.median(sizes, axis=0)
        height, width = np.ceil(median * min(1, _LONGEST_SIDE / median.max()))
    channels = 3 if has_colour else 1
    depth = 16 if 2 * deep_count > len(sizes) else 8
    return Format((int(height), int(width), channels), depth)


def read_pictures(name: str, pictures: Sequence[Any], wanted: Format) -> PendingArray:
    """Plan to read paths or Pillow's images."""

    def fill(array: NDArray[Any], part: int, parts: int) -> None:
        for row in range(part, len(array), parts):
            array[row] = _pixels(pictures[row], wanted)

    advice = f"Pass a smaller {setting('image_size')}."
    return PendingArray(name, (len(pictures), *wanted.shape), wanted.dtype, fill, advice=advice)


def _pixels(source: Any, wanted: Format) -> NDArray[Any]:
    """Decode one picture, turn it upright, and bring it to the wanted format."""
    height, width, channels = wanted.shape
    with _opened(source) as picture:
        from PIL import Image

        _refuse_deep_planes(picture)
        if is_path(source):
            picture.draft(None, (max(height, width),) * 2)  # a JPEG then decodes only as much as is needed
        else:
            picture = picture.copy()  # the caller's is not to be turned
        deep = None
        if _is_deep(picture):
            deep = _deep_values(source, picture, wanted.depth)
        else:
            _turn_upright(picture)

        def fitted(plane: Any) -> NDArray[Any]:
            return np.asarray(plane.resize((width, height), Image.Resampling.BILINEAR))

        if deep is not None and wanted.depth != 8:
            planes = np.atleast_3d(deep).astype(np.float32).transpose(2, 0, 1)
            values = np.stack([fitted(Image.fromarray(plane)) for plane in planes], axis=2)
            if len(planes) > channels:  # to grey, with Pillow's own weights
                return (values[..., :1] * 299 + values[..., 1:2] * 587 + values[..., 2:] * 114) / 1000
            return values
        if deep is not None:  # converting would clip 16 bits, not scale them
            picture = Image.fromarray((deep.clip(0, 65535) >> 8).astype(np.uint8))
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        values = fitted(picture.convert("RGB" if channels == 3 else "L")).reshape(wanted.shape)
        return values * np.float32(257) if wanted.depth == 16 else values


def _turn_upright(picture: Any) -> None:
    """Load the picture, and turn it by its EXIF tag. A damaged block of tags is no reason to lose it."""
    from PIL import ImageOps

    picture.load()
    # The pixels are turned before the tags are written back, which is what fails on most odd ones.
    with contextlib.suppress(ValueError, TypeError, SyntaxError, AttributeError, OSError, struct.error):
        ImageOps.exif_transpose(picture, in_place=True)


def _refuse_deep_planes(picture: Any) -> None:
    """Refuse a TIFF with deep colours in separate planes: Pillow would take each byte for a pixel."""
    tags = getattr(picture, "tag_v2", {})
    if tags.get(_PLANAR) == 2 and tags.get(_SAMPLES, 1) > 1 and np.max(tags.get(_BITS, 8)) > 8:
        raise ValueError("it has colours of over 8 bits in separate planes, which Pillow misreads")


def _is_deep(picture: Any) -> bool:
    """Return whether the picture has more than 8 bits for each value."""
    return picture.mode[0] in "IF" or _deep_colour_layout(picture) is not None


def _deep_colour_layout(picture: Any) -> str | None:
    """Return Pillow's name for the stored pixels, if they are colours of 16 bits each."""
    tiles = getattr(picture, "tile", None)
    if not tiles:
        return None
    arguments = tiles[0][-1]  # the decoder's, which are the layout or start with it
    layout = str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)
    is_deep_colour = layout[:-1] in ("RGB;16", "RGBA;16") and layout[-1] in _OTHER_BYTE_ORDER
    return layout if is_deep_colour else None


def _deep_values(source: Any, picture: Any, depth: int | None) -> NDArray[Any] | None:
    """Turn the picture upright. Return its values with all their bits, or None if 8 bits are wanted."""
    if picture.mode == "F" and depth == 8:
        raise ValueError("its values are floats of no known range, but the other pictures have 8 bits")
    layout = _deep_colour_layout(picture)
    _turn_upright(picture)
    if layout is None:
        return np.asarray(picture)
    if depth == 8 or not is_path(source):
        return None
    # Pillow keeps each colour's high byte. Told the other byte order, it gives the low one.
    swapped = layout[:-1] + _OTHER_BYTE_ORDER[layout[-1]]
    with _opened(source) as twin:
        twin.tile = [
            tile._replace(args=swapped if isinstance(tile.args, str) else (swapped, *tile.args[1:]))
            for tile in twin.tile
        ]
        _turn_upright(twin)
        values = np.asarray(picture) * 256.0 + np.asarray(twin)
    opacity = values[..., 3:] / 65535 if values.shape[2] == 4 else 1
    return values[..., :3] * opacity + 65535 * (1 - opacity)


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[Any]:
    image = needed("PIL.Image", "pillow", "Reading pictures")
    try:
        opener = image.open if is_path(source) else contextlib.nullcontext
        with warnings.catch_warnings(action="ignore"), opener(source) as picture:
            yield picture
    except DataError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, image.DecompressionBombError) as error:
        raise DataError(f"cannot read {source}: {reason(error)}. Replace it, or remove it.") from error
