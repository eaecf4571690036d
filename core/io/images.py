"""Turn an image file into a model's input."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from opcheck.core.errors import InputError
from opcheck.core.graph.values import shape_text, sizes, type_name
from opcheck.core.io.described import Described, described
from opcheck.core.limits import MAX_INPUT_BYTES
from opcheck.core.shapes.bind import fed_inputs

_MODES = {3: "RGB", 1: "L", 4: "RGBA"}  # by channels, the likeliest first
_LETTERBOX_GREY = 114  # as YOLO is trained
_FREE_SIDE, _STRIDE = 640, 32  # networks that halve a side five times need a multiple of 32
_DEPTHS = (8, 10, 12, 14, 16)  # the bits that cameras put in a 16-bit file
_USUAL = (
    "--mean 0 --std 255 gives 0 to 1, as for YOLO; "
    "--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375 is ImageNet's"
)


@dataclass(frozen=True)
class _ImageLayout:
    batch: tuple[int, ...]
    channels: int
    height: int | None
    width: int | None
    channels_last: bool


class Settings(Protocol):
    @property
    def mean(self) -> tuple[float, ...] | None: ...
    @property
    def std(self) -> tuple[float, ...] | None: ...
    @property
    def bgr(self) -> bool: ...
    @property
    def fit(self) -> str | None: ...
    @property
    def white(self) -> int: ...
    @property
    def in_own_units(self) -> bool: ...
    @property
    def model_path(self) -> Path | None: ...


def count_pages(path: Path) -> int:
    """Refuses a file that is no image. A camera's JPEG may hold a preview, which is no page."""
    with _opened(path) as stored:
        return 1 if stored.format == "MPO" else int(getattr(stored, "n_frames", 1))


def white_level(pages: Iterable[tuple[Path, int | None]]) -> int:
    """The top of the fewest bits that hold every 16-bit grey image; 0 if there is none."""
    peaks, colour = [], {}
    for path, page in pages:
        with _opened(path, page) as stored:
            if stored.mode.startswith("I"):
                peaks.append(int(np.asarray(stored).max()))
            elif ";16" in str(getattr(stored, "tile", "")) and stored.format != "BMP":
                colour[path] = int(np.asarray(stored.convert("RGB")).max())
    if colour and max(colour.values()) < 64:  # Pillow gives only their upper bytes
        raise InputError(
            f"{next(iter(colour))} has 16-bit colour, which is read as 8 bits, and would be "
            "nearly black. Save the model's input with numpy.save instead."
        )
    return next(2**bits - 1 for bits in _DEPTHS if max(peaks) < 2**bits) if peaks else 0


def read_image(path: Path, page: int | None, model: ir.Model, samples: Settings) -> dict[str, Any]:
    """The feed for the one input that takes an image. A fixed batch holds copies of it."""
    value, layout = _image_input(fed_inputs(model), path)
    assert value.name and value.dtype
    said = described(model, samples.model_path)
    mean, std = _normalization(value, layout.channels, samples, said)
    image = _decoded(path, page, _MODES[layout.channels])
    size = _size(layout, image, said)
    shape = (size[1], size[0], layout.channels)
    if np.prod([*layout.batch, *shape, 4.0]) > MAX_INPUT_BYTES:
        raise InputError(
            f"At {shape_text(value)}, {value.name} takes more than the limit of "
            f"{MAX_INPUT_BYTES // 2**30} GiB. Give smaller sizes with --shape."
        )
    is_deep = image.mode == "F"
    white = samples.white if is_deep else 255
    pixels = np.asarray(_fitted(image, size, samples.fit or said.fit, white), np.float32)
    if is_deep:
        bands = [pixels, pixels, pixels, np.full_like(pixels, white)][: layout.channels]
        as_stored = samples.in_own_units or value.dtype == ir.DataType.UINT16
        pixels = np.stack(bands, -1) * np.float32(1 if as_stored else 255 / white)
    pixels = pixels.reshape(shape)
    if (samples.bgr or said.bgr) and layout.channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][: layout.channels]]
    data = (pixels - mean) / std
    data = data if layout.channels_last else data.transpose(2, 0, 1)
    if value.dtype.is_integer():
        data = np.rint(data)
        if data.min() < value.dtype.min or data.max() > value.dtype.max:
            raise InputError(
                f"{path} gives values from {data.min():g} to {data.max():g}, which do not fit "
                f"the {type_name(value)} input {value.name}. Check --mean and --std."
            )
    batch = np.broadcast_to(data, (*layout.batch, *data.shape))
    return {value.name: batch.astype(value.dtype.numpy(), order="C")}


def image_input(model: ir.Model) -> ir.Value | None:
    found = _taking_images(fed_inputs(model))
    return found[0][0] if len(found) == 1 else None


def _taking_images(inputs: Sequence[ir.Value]) -> list[tuple[ir.Value, _ImageLayout]]:
    found = [(value, layout) for value in inputs if (layout := _layout(value))]
    return [each for each in found if each[1].channels == 3] or found  # beside a mask, say


def _image_input(inputs: Sequence[ir.Value], path: Path) -> tuple[ir.Value, _ImageLayout]:
    found = _taking_images(inputs)
    if len(found) == 1:
        return found[0]
    listed = ", ".join(f"{value.name} is {shape_text(value)}" for value in inputs)
    raise InputError(
        f"{path} is an image, but {'several inputs take one' if found else 'no input takes one'} "
        f"with 1, 3 or 4 channels: {listed or 'the model has none'}. Fix free channels with "
        "--shape, or give .npz files keyed by input name."
    )


def _layout(value: ir.Value) -> _ImageLayout | None:
    shape, dtype = sizes(value), value.dtype
    if not shape or len(shape) not in (3, 4) or not isinstance(value.type, ir.TensorType):
        return None
    if dtype is None or not (dtype.is_floating_point() or dtype.is_integer()) or 0 in shape:
        return None
    batch, (first, middle, last) = tuple(size or 1 for size in shape[:-3]), shape[-3:]
    for channels in _MODES:
        if first == channels:
            return _ImageLayout(batch, channels, middle, last, False)
        if last == channels:
            return _ImageLayout(batch, channels, first, middle, True)
    return None


def _normalization(
    value: ir.Value, channels: int, samples: Settings, said: Described
) -> list[NDArray[np.float32]]:
    assert value.dtype is not None
    mean, std = samples.mean, samples.std
    if said.scaling and value.dtype.is_floating_point():
        mean, std = mean or said.scaling[0], std or said.scaling[1]
    if value.dtype.is_floating_point() and not (mean and std):
        raise InputError(
            f"{value.name} is {type_name(value)}, so images need both --mean and --std, as in "
            f"training: each pixel, from 0 to 255, becomes (pixel - mean) / std. {_USUAL}."
        )
    if value.dtype == ir.DataType.UINT8 and (any(mean or ()) or set(std or [1]) != {1}):
        raise InputError(
            f"{value.name} is uint8, so it takes the pixels as they are. Leave out --mean and "
            "--std."
        )
    for flag, row in (("--mean", mean), ("--std", std)):
        if row and len(row) not in (1, channels):
            raise InputError(
                f"{flag} has {len(row)} numbers, but {value.name} is {shape_text(value)}. "
                "Give one number, or one for each channel."
            )
    return [np.array(row, np.float32) for row in (mean or [0], std or [1])]


def _decoded(path: Path, page: int | None, mode: str) -> Image.Image:
    """16-bit grey stays one band, of floats."""
    with _opened(path, page) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            return Image.fromarray(np.asarray(image).astype(np.float32))
        return image.convert(mode)


@contextlib.contextmanager
def _opened(path: Path, page: int | None = None) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd EXIF data, or a palette's transparency
            with Image.open(path) as stored:
                if page:
                    stored.seek(page)
                if stored.mode == "F" or (stored.mode, stored.format) == ("I", "TIFF"):
                    raise InputError(
                        f"{path} holds float, signed or 32-bit values, so it does not say what is "
                        "black and white. Save the model's input with numpy.save instead."
                    )
                yield stored
    except InputError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own
        cause = "its format is not known" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(
            f"{path} is not a readable image ({cause}). Replace it, or take it out."
        ) from error


def _size(layout: _ImageLayout, image: Image.Image, said: Described) -> tuple[int, int]:
    """A free side follows the metadata, else the image's shape."""
    if said.size:
        return layout.width or said.size[1], layout.height or said.size[0]
    if layout.height:
        scale = layout.height / image.height
    else:
        scale = layout.width / image.width if layout.width else min(1, _FREE_SIDE / max(image.size))
    width, height = (max(1, round(side * scale / _STRIDE)) * _STRIDE for side in image.size)
    return layout.width or width, layout.height or height


def _fitted(image: Image.Image, size: tuple[int, int], fit: str | None, white: int) -> Image.Image:
    bilinear = Image.Resampling.BILINEAR
    if fit == "crop":
        return ImageOps.fit(image, size, bilinear)
    if fit != "letterbox":
        return image.resize(size, bilinear)
    scale = min(size[0] / image.width, size[1] / image.height)
    width, height = (max(1, round(side * scale)) for side in image.size)
    grey = (*[_LETTERBOX_GREY] * 3, 255)[: len(image.getbands())]
    boxed = Image.new(image.mode, size, grey[0] * white / 255 if image.mode == "F" else grey)
    corner = (size[0] - width) // 2, (size[1] - height) // 2
    boxed.paste(image.resize((width, height), bilinear), corner)
    return boxed
