"""A patch replaces only what it wrote itself, and makes nothing more readable than its source.

`release_a32a59b/` is from that commit's `patch net.onnx -t dla --precision int8 --inputs SAMPLES
--prefer device`, and `last_7c25811.json` from that commit's `scan net.onnx -t dml`.
"""

import json
import os
import shutil
import stat
from pathlib import Path

import onnx
import pytest

from opcheck.core.errors import InputError
from opcheck.core.io import stamp
from opcheck.core.io.load import load
from opcheck.core.io.save import staged
from opcheck.targets.tensorrt.cache import own_cache
from tests.support.cli import SPLIT, opcheck
from tests.support.io import write_external
from tests.support.models import write_model

HERE = Path(__file__).parent
SOURCE, MODEL, CACHE = Path("net.onnx"), Path("net.dla.onnx"), Path("net.dla.cache")
SCRIPT = Path("net.dla.build.sh")
needs_modes = pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes")

EDITS = {
    "metadata": lambda m: m.metadata_props.add(key="licence", value="ours"),
    "pin": lambda m: m.metadata_props.add(key="opcheck.nodes", value='{"pinned": ["last"]}'),
    "doc string": lambda m: setattr(m, "doc_string", "reviewed"),
    "node's doc string": lambda m: setattr(m.graph.node[0], "doc_string", "reviewed"),
    "version": lambda m: setattr(m, "model_version", 7),
    "freed batch": lambda m: setattr(
        m.graph.input[0].type.tensor_type.shape.dim[0], "dim_param", "n"
    ),
    "declared shape": lambda m: m.graph.value_info.append(
        onnx.helper.make_tensor_value_info("c", 1, [1, 4, 8, 8])
    ),
    "output": lambda m: m.graph.output.append(onnx.helper.make_tensor_value_info("c", 1, None)),
    "opset": lambda m: setattr(m.opset_import[0], "version", 18),
    "node name": lambda m: setattr(m.graph.node[0], "name", "stem"),
    "operator": lambda m: setattr(m.graph.node[-1], "op_type", "Tanh"),
}


@pytest.fixture(autouse=True)
def as_the_release_left_it(tmp_path, monkeypatch):
    shutil.copytree(HERE / "release_a32a59b", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    shutil.copy(MODEL, "planned.onnx")


def publish(output=MODEL, side_files=None, model="planned.onnx"):
    """Write what the release wrote again, as a patch that was given no -o."""
    with staged(load(Path(model)), output, Path(model), may_replace=()) as copy:
        return copy.publish(side_files)


def edit(path, change):
    change(model := onnx.load(path))
    onnx.save(model, path)
    return path.read_bytes()


@pytest.mark.parametrize("writer", ["this release", "a32a59b"])
@pytest.mark.parametrize("kind", EDITS)
def test_any_edit_protects_the_model(kind, writer):
    if writer == "this release":
        publish()
    edited = edit(MODEL, EDITS[kind])
    with pytest.raises(InputError, match=r"net\.dla\.onnx exists"):
        publish()
    assert MODEL.read_bytes() == edited


def test_an_unedited_model_is_replaced_whoever_saved_it():
    publish()
    edit(MODEL, lambda model: None)
    assert publish(model=SOURCE) == [MODEL]
    assert publish() == [MODEL]  # also a copy in which nothing had changed


def test_the_releases_model_yields_to_one_with_other_pins():
    edit(Path("planned.onnx"), EDITS["pin"])
    assert publish() == [MODEL]


def test_the_releases_script_shows_that_a_pin_was_swapped():
    def pin(name):
        def change(model):
            stored = {each.key: each.value for each in model.metadata_props}
            (record,) = json.loads(stored["opcheck.patches"])
            record["fixes"] = [{"name": "pin-to-fallback", "exactness": "exact", "count": 1}]
            stored["opcheck.patches"] = json.dumps([record])
            stored["opcheck.nodes"] = json.dumps({"pinned": [name]})
            onnx.helper.set_model_props(model, stored)

        edit(MODEL, change)
        return MODEL in stamp.own_files(MODEL, load(Path("planned.onnx")))

    SCRIPT.write_bytes(stamp.signed_script(b"trtexec '--layerDeviceTypes=last:GPU,last_*:GPU'\n"))
    assert pin("last") and not pin("first")


def test_text_survives_other_line_ends_and_keeps_a_comment():
    (text,) = publish(Path("net.onnxtxt"))
    text.write_bytes(text.read_bytes().replace(b"\n", b"\r\n"))
    publish(text)
    text.write_text("# reviewed\n" + text.read_text())
    with pytest.raises(InputError, match="exists"):
        publish(text)


def test_edited_external_weights_protect_the_model(tmp_path):
    source = write_external(tmp_path)
    output, data = publish(Path("out.onnx"), model=source)
    assert stamp.own_files(output) == [output]
    data.write_bytes(bytes(data.stat().st_size))
    assert stamp.own_files(output) == []


@pytest.mark.parametrize("path", [CACHE, SCRIPT])
def test_an_edited_side_file_is_kept(path):
    written = path.read_bytes()
    path.write_bytes(edited := written.replace(b"3c010204", b"3d010204").replace(b"=0", b"=1"))
    with pytest.raises(InputError, match=f"{path} exists"):
        publish(side_files={path: written})
    publish()
    assert path.read_bytes() == edited


def test_the_releases_stamp_still_binds_its_cache():
    assert own_cache(MODEL).scales["y"] == pytest.approx(1 / 127)
    edit(MODEL, EDITS["metadata"])
    assert own_cache(MODEL).path == CACHE
    edit(MODEL, EDITS["operator"])
    with pytest.raises(InputError, match="another model"):
        own_cache(MODEL)


def test_only_a_typed_output_is_consent():
    Path("pyproject.toml").write_text('[tool.opcheck]\noutput = "notes.txt"\ntarget = "dla"\n')
    (notes := Path("notes.txt")).write_text("mine")
    refused = opcheck("patch", SOURCE, "--yes")
    assert (refused.code, notes.read_text()) == (2, "mine") and "notes.txt exists" in refused.words
    assert " -o " not in opcheck("patch", SOURCE, "--dry-run").words.partition("Next")[2]
    assert opcheck("patch", SOURCE, "-o", notes).code == 0
    assert opcheck("patch", SOURCE).code == 0  # it is opcheck's own by now


@needs_modes
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o400])
def test_nothing_is_more_readable_than_its_source(tmp_path, mode):
    (folder := tmp_path / "private").mkdir()
    (model := write_model(folder, SPLIT)).chmod(mode)
    assert opcheck("patch", model, "-t", "dla", "--report", folder / "report.md").code == 0
    modes = {p.name: stat.S_IMODE(p.stat().st_mode) for p in folder.iterdir() if p != model}
    assert modes.keys() == {"model.dla.onnx", "model.dla.build.sh", "report.md"}
    assert {each & 0o066 for each in modes.values()} == {mode & 0o066}
    assert modes["model.dla.build.sh"] & 0o707 == 0o700


@needs_modes
def test_private_weights_and_a_private_predecessor_count_too(tmp_path):
    source = write_external(tmp_path)
    (tmp_path / "model.data").chmod(0o600)
    written = publish(Path("out.onnx"), {Path("out.cache"): b"TRT-1\n"}, source)
    MODEL.chmod(0o600)
    assert [stat.S_IMODE(p.stat().st_mode) for p in (*written, *publish())] == [0o600] * 4


def test_a_default_that_an_older_release_stored_converts_nothing():
    Path(".opcheck").mkdir()
    shutil.copy(HERE / "last_7c25811.json", ".opcheck/last.json")
    done = opcheck("patch", "--json")
    assert (done.json["after"]["target"], done.json["output"]) == ("dml", None)


def test_the_last_run_of_the_release_opens_whole():
    Path(".opcheck").mkdir()
    shutil.copy("last.json", ".opcheck")
    assert "net.onnx --target dla --precision int8, last used" in opcheck("inspect").words
