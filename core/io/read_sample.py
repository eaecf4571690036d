"""Read one sample of `--inputs` and check it against the model."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from opcheck.core.errors import InputError
from opcheck.core.graph.dims import BOUND, Size, dims_of
from opcheck.core.graph.values import shape_text, sizes, type_name
from opcheck.core.io.decoders import cache_axis
from opcheck.core.io.samples import Sample, Samples, is_image, is_sound, tensor_files
from opcheck.core.io.stacks import UNNAMED
from opcheck.core.limits import MAX_INPUT_BYTES
from opcheck.core.shapes.analyse import at_sizes
from opcheck.core.shapes.bind import SET_VALUES, fed_inputs
from opcheck.core.shapes.contradictions import shape_fault


def read_sample(
    samples: Samples, index: int, model: ir.Model, as_chat: bool = False
) -> dict[str, Any]:
    """One sample in the model's types. A sequence is stored stacked on a first axis."""
    sample = samples.each[index]
    if is_image(sample.path):
        from opcheck.core.io.images import read_image  # only images need Pillow

        return read_image(sample.path, sample.page, model, samples)
    inputs = {value.name or "": value for value in fed_inputs(model)}
    example = f"numpy.savez(path, **{{{next(iter(inputs), 'x')!r}: array}})"
    arrays = _arrays_of(sample, samples, inputs, example, as_chat)
    if list(arrays) == [UNNAMED] and UNNAMED not in inputs:
        if len(inputs) != 1:
            raise InputError(
                f"{sample} holds one array with no name, and the model has {len(inputs)} inputs. "
                f"Give an .npz file keyed by these names: {', '.join(inputs) or 'it has none'}."
            )
        arrays = dict(zip(inputs, arrays.values(), strict=True))
    for name, fixed in model.graph.meta.get(SET_VALUES, {}).items():
        if name in arrays and not np.array_equal(
            arrays.pop(name).astype(fixed.dtype).ravel(), fixed.ravel()
        ):
            raise InputError(f"{sample} holds another {name} than --value gives. Leave one out.")
    if not arrays:
        raise InputError(f"{sample} holds no arrays. Write it with {example}.")
    feeds: dict[str, Any] = {}
    for name, array in arrays.items():
        if name not in inputs:
            raise InputError(
                f"{sample} holds {name}, which is not an input of the model. "
                f"Key the arrays by these names: {', '.join(inputs) or 'it has none'}."
            )
        value = inputs[name]
        array = _converted(array, value, sample)
        if sample.rows and len(array) == 1 and array.ndim - 1 == len(value.shape or ()):
            array = array[0, ...]
        held = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
        if isinstance(held, ir.SequenceType):
            feeds[name] = [np.asarray(item) for item in np.atleast_1d(array)]
            _check_shape(array.shape[1:], value, sample)
        else:
            feeds[name] = _for_the_batch(array, value) if model.graph.meta.get(BOUND) else array
            _check_shape(feeds[name].shape, value, sample)
    _check_named_sizes(feeds, model, sample)
    return feeds


def _arrays_of(
    sample: Sample, samples: Samples, inputs: Mapping[str, ir.Value], example: str, as_chat: bool
) -> dict[str, NDArray[Any]]:
    path, values = sample.path, list(inputs.values())
    if sample.text and [value.dtype for value in values] == [ir.DataType.STRING]:
        return {UNNAMED: np.full([size or 1 for size in sizes(values[0]) or ()], sample.text)}
    if sample.text:
        as_chat |= any(cache_axis(value) is not None for value in values)
        return samples.text_reader.feeds(sample.text, values, as_chat)
    if is_sound(path):
        return samples.sound_reader.feeds(path, values)
    if sample.rows is None:
        return _read_data_set(path, list(inputs)) if path.is_dir() else _read(path, example)
    if (stack := samples.open_stack.get(path)) is None:
        stack = _read(path, example)
        samples.open_stack.clear()
        samples.open_stack[path] = stack
    return {name: data[sample.rows] for name, data in stack.items()}


def _for_the_batch(array: NDArray[Any], value: ir.Value) -> NDArray[Any]:
    """As with an image, a batch that `--shape` fixed holds copies of a single sample."""
    count, *rest = sizes(value) or (None,)
    is_single = array.ndim == len(rest) + 1 > 1 and len(array) == 1
    fits = count and is_single and count * array.nbytes <= MAX_INPUT_BYTES
    return np.repeat(array, count, 0) if count and fits else array


def copies_in(feeds: Mapping[str, Any]) -> int:
    """The size of a batch that holds one item over and over, else 1."""
    arrays = [data for data in feeds.values() if isinstance(data, np.ndarray) and data.ndim > 2]
    counts = {len(data) if len(data) > 1 and (data == data[0]).all() else 1 for data in arrays}
    return counts.pop() if len(counts) == 1 else 1


def _read_data_set(folder: Path, names: list[str]) -> dict[str, NDArray[Any]]:
    """A tensor with no name of an input goes by its number, as in ONNX's own tests."""
    arrays = {}
    files = tensor_files(folder)
    _check_size(sum(path.stat().st_size for path in files), folder)
    for path in files:
        number = int(path.stem.partition("_")[2])
        try:
            tensor = onnx.load_tensor(path, "protobuf")
            array = onnx.numpy_helper.to_array(tensor, str(folder))
        except Exception as error:  # protobuf, ONNX and NumPy each have their own
            raise InputError(
                f"{path} is not a readable ONNX tensor ({error}). Write it with onnx.save_tensor."
            ) from error
        by_number = names[number] if number < len(names) else tensor.name or path.name
        text = array.dtype == object
        arrays[tensor.name if tensor.name in names else by_number] = (
            array.astype(str) if text else array
        )
    return arrays


def _check_size(size: int, path: Path) -> None:
    if size > MAX_INPUT_BYTES:
        raise InputError(
            f"{path} holds more than the limit of {MAX_INPUT_BYTES // 2**30} GiB. "
            "Save a smaller batch."
        )


def _read(path: Path, example: str) -> dict[str, NDArray[Any]]:
    kind = ".npy" if path.suffix.lower() == ".npy" else ".npz"
    try:
        if kind == ".npy":
            _check_size(path.stat().st_size, path)
            with path.open("rb") as file:
                return {UNNAMED: np.lib.format.read_array(file)}
        with zipfile.ZipFile(path) as archive:
            _check_size(sum(entry.file_size for entry in archive.infolist()), path)
            return {
                name.removesuffix(".npy"): np.lib.format.read_array(archive.open(name))
                for name in archive.namelist()
            }
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
        cause = "it holds Python objects" if "allow_pickle" in str(error) else error
        way = example if kind == ".npz" else "numpy.save(path, array)"
        raise InputError(
            f"{path} is not a readable {kind} file of arrays ({cause}). Write it with {way}."
        ) from error


def _converted(array: NDArray[Any], value: ir.Value, sample: Sample) -> NDArray[Any]:
    """Convert where that changes no number, or only rounds one float type to another."""
    dtype = None if isinstance(value.type, ir.OpaqueType) else value.dtype
    if dtype == ir.DataType.STRING and array.dtype.kind in "SU":
        text = np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
        return np.asarray(text).astype(object)
    if dtype not in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        assert dtype is not None
        wanted = dtype.numpy()
        if array.dtype.kind == "V" and not array.dtype.names and array.itemsize == wanted.itemsize:
            return array.view(wanted)  # how NumPy saves bfloat16 and its kin
        if array.dtype.kind in "biuf" or array.dtype == wanted:
            with np.errstate(all="ignore"):
                result = array.astype(wanted, order="C", copy=False)
                rounded = dtype.is_floating_point() and array.dtype.kind == "f"
                same = np.isfinite(result) == np.isfinite(array) if rounded else result == array
            if array.dtype == wanted or np.all(same):
                return result
    raise InputError(
        f"{sample}: {value.name} holds {array.dtype} values that do not fit the model's "
        f"{type_name(value)}. Save it as {type_name(value)}."
    )


def _check_shape(shape: tuple[int, ...], value: ir.Value, sample: Sample) -> None:
    if value.shape is None:
        return
    found = f"{sample}: {value.name} is {'x'.join(map(str, shape)) or 'a scalar'}"
    pairs = list(zip(value.shape.dims, shape, strict=False))
    if len(shape) != len(value.shape) or any(isinstance(d, int) and d != n for d, n in pairs):
        raise InputError(
            f"{found}, but the model takes {shape_text(value)}. "
            "Save an array of that shape, one file for each sample, or change --shape if that is "
            "what set it."
        )


def _check_named_sizes(feeds: Mapping[str, Any], model: ir.Model, sample: Sample) -> None:
    shapes = {name: data.shape for name, data in feeds.items() if isinstance(data, np.ndarray)}
    named: dict[Size, int] = {}
    for value in (value for value in fed_inputs(model) if value.name in shapes):
        dims, shape = dims_of(value) or (), shapes[value.name or ""]
        for dim, size in zip(dims, shape, strict=False):
            # A decoder's first step has an empty cache, whatever its axes are called.
            is_shared = isinstance(dim, str) and dims.count(dim) == 1 and size > 0
            if is_shared and named.setdefault(dim, size) != size:
                if _joins_unlike_sizes(model, shapes):
                    return
                raise InputError(
                    f"{sample}: {value.name} is {'x'.join(map(str, shape))}, which makes {dim} "
                    f"{size}, but another axis makes it {named[dim]}. Give both the same size."
                )


def _joins_unlike_sizes(model: ir.Model, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Some exporters give one name to a decoder's tokens and to its cache."""
    given = {(name, axis): size for name, own in shapes.items() for axis, size in enumerate(own)}
    joins = any(node.op_type == "Concat" for node in model.graph)
    return joins and not any(map(shape_fault, at_sizes(model, given).graph))
