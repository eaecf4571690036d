"""Say what a file is when it is not an ONNX model, and what to do about it."""

import re
import zipfile
from pathlib import Path

from opcheck.core.errors import InputError

HEAD_BYTES = 8192

_TORCH = "Export the model to ONNX with torch.onnx.export."
_TENSORFLOW = "Convert it to ONNX with tf2onnx."
_SOURCE = "Give the .onnx file that it was made from."
_UNPACK = "Unpack it and give the .onnx file inside."
_DOWNLOAD = "Download the model again from its direct link (on Hugging Face, /resolve/ for /blob/)."
_MODEL = "Give the path of the .onnx file."
_EXPORT = "Export the model to ONNX, for example with optimum-cli export onnx."

# How a file begins -> what it is, and the next step.
_SIGNATURES = (
    (rb"version https://git-lfs", "a Git LFS pointer, not the data itself", "Run git lfs pull."),
    (rb"(?:\.\./)*\.git/annex/|/annex/objects/", "a git-annex pointer", "Run git annex get."),
    (rb"(?i)\s*(?:<\?xml[^>]*>\s*)?<net\b", "an OpenVINO IR model", _SOURCE),
    (rb"(?i)\s*<(?:!doctype|html|head|body|!--|\?xml|meta|script)", "an HTML page", _DOWNLOAD),
    (rb".{4}TFL3", "a TFLite model", _TENSORFLOW),
    (rb".{4}ORTM", "an ONNX Runtime .ort model", _SOURCE),
    (rb".{4}ET\d\d", "an ExecuTorch program", _TORCH),
    (rb"ptrt|ftrt|.{2}\x00\x00\{.*?\}[pf]trt", "a TensorRT engine", _SOURCE),
    (rb".{4}\x00{4}\{\s*[\"}]", "a safetensors file, which holds weights and no graph", _EXPORT),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as a PyTorch checkpoint", _TORCH),
    (rb"GGUF", "a GGUF model", _EXPORT),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", _TENSORFLOW),
    (rb"\x93NUMPY", "a NumPy array", _MODEL),
    (rb"\x1f\x8b", "a gzip archive", _UNPACK),
    (rb"BZh[1-9]|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|Rar!|.{257}ustar", "an archive", _UNPACK),
    (rb"\x89PNG|\xff\xd8\xff|GIF8", "an image", _MODEL),
    (rb"%PDF", "a PDF document", _MODEL),
    (rb"\s*(?:\{\s*\"|\[\s*[{\"])", "a JSON file", _MODEL),
    (rb"\s*ir_version\s*:", "a model in protobuf's text format", "Convert it with onnx.save."),
    (rb"\x00{256}", "filled with zeros, as an unfinished download is", "Download it again."),
)
_ONNX_TEXT = rb"\s*(?:#[^\n]*\n\s*)*<[^>]*\b(?:ir_version|opset_import)\s*:"
_TENSORFLOW_GRAPH = rb"(?:\x08\x01\x12|\x0a).*(?:Placeholder|\x12\x05Const|tensorflow)"


def foreign_file(path: Path, head: bytes) -> InputError | None:
    """The error for a file in some other format. `head` is its first `HEAD_BYTES`."""
    found = _archive(path) if head.startswith(b"PK") else None
    start = head.removeprefix(b"\xef\xbb\xbf")
    for pattern, what, step in _SIGNATURES:
        if found is None and re.match(pattern, start, re.DOTALL):
            found = what, step
    return found and InputError(f"{path} is {found[0]}. {found[1]}")


def not_a_model(path: Path, head: bytes) -> InputError | None:
    """As `foreign_file`, with the guesses that are safe once parsing has failed."""
    if error := foreign_file(path, head):
        return error
    if re.match(_ONNX_TEXT, head.removeprefix(b"\xef\xbb\xbf")):
        return InputError(f"{path} is ONNX text. Name it {path.stem}.onnxtxt.")
    if re.match(_TENSORFLOW_GRAPH, head, re.DOTALL):
        return InputError(f"{path} is a TensorFlow graph. {_TENSORFLOW}")
    if path.suffix in (".engine", ".plan", ".trt"):
        return InputError(f"{path} is not ONNX; by its name it is a TensorRT engine. {_SOURCE}")
    if path.name.endswith((".data", "_data")):
        return InputError(f"{path} is not ONNX; by its name it is a model's weights. {_MODEL}")
    if re.fullmatch(rb"[\t\n\r\x20-\x7e]+", head):
        line = head.decode().strip().partition("\n")[0][:60].strip()
        return InputError(f'{path} is a text file that begins "{line}". {_DOWNLOAD}')
    return None


def _archive(path: Path) -> tuple[str, str]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return "an incomplete zip archive, perhaps a PyTorch checkpoint", "Download it again."
    if any(name.endswith(("data.pkl", "archive_format")) for name in names):
        return "a PyTorch checkpoint or TorchScript archive", _TORCH
    if "model.weights.h5" in names:
        return "a Keras model", _TENSORFLOW
    if names and all(name.endswith(".npy") for name in names):
        return "a NumPy .npz file", "Give it to --inputs, and the .onnx file as the model."
    return "a zip archive", _UNPACK


def folder_error(path: Path) -> InputError:
    models = sorted([*path.glob("*.onnx"), *path.glob("onnx/*.onnx"), *path.glob("*.onnxtxt")])
    if models:
        return InputError(f"{path} is a folder. Give a model file in it, such as {models[0]}.")
    if (path / "saved_model.pb").exists():
        return InputError(f"{path} is a folder with a TensorFlow SavedModel. {_TENSORFLOW}")
    return InputError(f"{path} is a folder with no .onnx file in it. {_MODEL}")


def missing_error(path: Path) -> InputError:
    import difflib

    if path.is_symlink():
        return InputError(
            f"{path} is a link to {path.readlink()}, which does not exist. "
            "Download the model again, or give the file itself."
        )
    close = difflib.get_close_matches(path.name, [p.name for p in path.parent.glob("*.onnx*")], 1)
    step = f"Did you mean {path.with_name(close[0])}?" if close else "Check the path."
    return InputError(f"{path} does not exist. {step}")
