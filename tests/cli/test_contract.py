"""The command line's contract: output, JSON, exit codes, errors and the last-model record."""

import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from opcheck.cli.streams import jsonable
from opcheck.cli.text import byte_text, command_text, plain
from opcheck.core.results import Verification
from tests.support.cli import CLEAN, HOSTILE, SPLIT, opcheck, write_hostile
from tests.support.models import write_model

pytestmark = pytest.mark.usefixtures("in_empty_folder")
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX shells and signals")

REPORT_FIELDS = {"target", "version", "nodes", "partitions", "transfer_bytes", "notes", "findings"}
FREE = SPLIT.replace("1,2,4,4", "batch,2,4,4")


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model(text=SPLIT, name="model.onnx"):
    return write_model(Path(), text, name=name)


def process(*arguments, code=None, **settings):
    start = ["-c", code] if code else ["-m", "opcheck.cli"]
    return subprocess.Popen(
        [sys.executable, *start, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | settings,
    )


def test_scan_shows_three_targets_and_ends_with_a_command_that_works():
    done = opcheck("scan", model(FREE, "my model.onnx"), "--shape", "batch=1")
    lines = done.out.splitlines()
    assert done.code == 1
    assert {"cpu", "dml", "dla"} <= {line.split()[0] for line in lines[1:7] if line}
    assert "HardSwish" in done.out and "fix: hardswish-to-clip" in done.words
    assert all(len(line) <= 80 and line == line.rstrip() for line in lines)
    assert lines[-1] == "Next: opcheck patch 'my model.onnx' --target dla --shape batch=1"
    assert opcheck(*shlex.split(lines[-1])[2:]).code == 0
    assert Path("my model.dla.onnx").is_file()


def test_sizes_that_a_patch_needs_are_named_beside_the_next_command():
    done = opcheck("scan", model(FREE), "--target", "dla")
    assert "dla needs sizes: add --shape x=Nx2x4x4 with your numbers" in done.words


def test_every_fix_of_a_finding_has_an_exactness():
    head = "(float[n,8] x) => (float[n,8] y) { a = Relu(x)  y = Sigmoid(a) }"
    done = opcheck("scan", model(head), "--target", "dla", "--json")
    found = {(f["fix"], f["exactness"]) for f in done.json["targets"][0]["findings"]}
    assert found == {("bind-shapes", "exact"), (None, None)}


def test_a_fix_that_scan_names_is_applied_while_sizes_are_free():
    lone = model("(float[n,2,4,4] x) => (float[n,2,4,4] y) { y = HardSwish(x) }")
    done = opcheck("patch", lone, "--target", "dla", "--dry-run", "--json").json
    assert [f["fix"] for f in done["before"]["findings"]] == ["bind-shapes", "hardswish-to-clip"]
    assert [f["fix"] for f in done["after"]["findings"]] == ["bind-shapes"]


def test_scan_names_the_pass_that_spreads_a_long_axis():
    wide = model("(float[1,2,1,9000] x) => (float[1,2,1,9000] y) { a = Relu(x)  y = Add(a, a) }")
    done = opcheck("patch", wide, "--target", "dla", "--dry-run", "--json")
    assert {f["fix"] for f in done.json["before"]["findings"]} == {"lift-to-rank-4"}
    assert done.code == 0


def test_stripping_quantization_needs_no_other_consent():
    quantized = """(float[1,2,4,4] x) => (float[1,2,4,4] y) <float s = {0.1}, int8 z = {0}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = Relu(d)
    }"""
    done = opcheck("scan", model(quantized), "--target", "dla", "--precision", "INT8")
    assert "strip-quantization (approximate)" in done.words
    assert done.out.endswith("patch model.onnx --target dla --precision int8\n")


def test_the_table_marks_predictions():
    assert "(predicted)" in opcheck("scan", model(CLEAN), "--target", "dla").out
    assert "predicted" not in opcheck("scan", "model.onnx", "--target", "cpu").out


def test_a_flag_for_another_target_gets_a_note():
    done = opcheck("scan", model(CLEAN), "--target", "cpu", "--standalone")
    assert done.code == 0 and "--standalone is for --target dla" in done.err


def test_scan_json_has_the_contract_fields():
    done = opcheck("scan", model(), "--target", "DLA", "--target", "cpu@1.16", "--json")
    dla, cpu = done.json["targets"]
    assert (done.code, done.json["schema"], done.err) == (1, 1, "")
    assert set(dla) >= REPORT_FIELDS and (cpu["version"], cpu["findings"]) == ("1.16.3", [])
    (finding,) = dla["findings"]
    assert (finding["op"], finding["verdict"], finding["node"]) == ("HardSwish", "fallback", "act")
    assert opcheck("scan", "model.onnx", "--target", "cpu").code == 0


def test_patch_and_bench_go_on_from_the_scan():
    opcheck("scan", model(FREE), "--shape", "batch=1", "--target", "dla")
    model(CLEAN, "other.onnx")
    patched = opcheck("patch", "--json")
    assert "Using model.onnx --target dla --shape batch=1" in patched.err
    result = patched.json
    assert (patched.code, result["output"]) == (0, "model.dla.onnx")
    assert (result["before"]["partitions"], result["after"]["partitions"]) == (2, 1)
    assert result["verification"]["passed"] and "onnxruntime" in result["verification"]["reference"]
    assert all({"name", "exactness", "count"} <= set(fix) for fix in result["fixes"])
    opcheck("scan", "model.dla.onnx", "--target", "dla")  # a look at the result keeps the pair
    timed = opcheck("bench", "--json", "--duration", "0.05", "--report", "bench.html").json
    assert [run["model"] for run in timed["runs"]] == ["model.onnx", "model.dla.onnx"]
    assert (timed["target"], timed["measured_on"]) == ("dla", "cpu")
    page = Path("bench.html").read_text(encoding="utf-8")
    assert "These are CPU times" in page and "<circle" in page and "Output errors" in page


def test_nothing_to_fix_writes_nothing():
    done = opcheck("patch", model(CLEAN), "--target", "cpu")
    assert done.code == 0 and "Nothing to fix" in done.out
    assert [path.name for path in Path().glob("*.onnx")] == ["model.onnx"]


def test_a_dry_run_leaves_the_folder_alone_and_names_the_real_run():
    done = opcheck("patch", model(), "--target", "dla", "--dry-run")
    assert done.out.splitlines()[-1] == "Next: opcheck patch model.onnx --target dla --yes"
    assert (done.code, os.listdir()) == (0, ["model.onnx"])


def test_a_refused_patch_exits_with_3(monkeypatch):
    wrong = Verification(False, float("inf"), "a stand-in", "The outputs differ.")
    monkeypatch.setattr("opcheck.core.patch.checking.verify_patch", lambda *_, **__: wrong)
    done = opcheck("patch", model(), "--target", "dla")
    assert done.code == 3 and "Refused: The outputs differ." in done.words
    assert os.listdir() == ["model.onnx"]
    assert jsonable(wrong)["max_abs_error"] is None


def test_a_patch_that_cannot_be_checked_names_the_flag_that_writes_it(monkeypatch):
    unchecked = Verification(None, problem="The original does not run here.")
    monkeypatch.setattr("opcheck.core.patch.checking.verify_patch", lambda *_, **__: unchecked)
    done = opcheck("patch", model(), "--target", "dla")
    assert (done.code, os.listdir()) == (3, ["model.onnx"]) and "--unverified" in done.out
    assert opcheck("patch", "model.onnx", "--target", "dla", "--unverified").code == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("scan missing.onnx", "missing.onnx"),
        ("verify model.onnx", "Missing argument"),
        ("scan model.onnx --targt dla", "--target"),
        ("scan model.onnx --target tpu", "Unknown target"),
        ("scan model.onnx --shape y=1", "no input"),
        ("scan model.onnx --report out.pdf", ".html or .md"),
        ("scan model.onnx --report nowhere/out.md", "writable folder"),
        ("patch model.onnx", "--target"),
        ("patch model.onnx --target dla --target tpu", "Unknown target 'tpu'"),
        ("bench model.onnx --target dla --target cpu", "one target"),
        ("patch model.onnx --target dla -o model.onnx", "model.onnx"),
        ("patch model.onnx --target dla -o out.md --report out.md", "overwrite"),
        ("patch model.onnx --target dla --skip hardswish-to-clp", "hardswish-to-clip"),
        ("explain rund", "Round"),
        ("scna model.onnx", "scan"),
    ],
)
def test_bad_input_is_one_message_and_exit_2(arguments, words):
    before = model().read_bytes()
    text, as_json = opcheck(*arguments.split()), opcheck(*arguments.split(), "--json")
    assert (text.code, text.out) == (2, "")
    assert text.err.startswith("error: ") and words in text.err
    assert as_json.code == 2 and set(as_json.json) == {"schema", "error"}
    assert words in as_json.json["error"]
    assert os.listdir() == ["model.onnx"] and Path("model.onnx").read_bytes() == before


def test_inspect_refuses_missing_inputs_before_it_opens():
    done = opcheck("inspect", model(), "--inputs", "nowhere.npz")
    assert (done.code, done.out) == (2, "") and "nowhere.npz" in done.err


def test_with_no_record_the_only_model_is_taken():
    assert "no .onnx file" in opcheck("inspect").err
    model(CLEAN, "a.ONNX"), model(CLEAN, "b.onnx")
    assert "a.ONNX, b.onnx" in opcheck("inspect").err
    Path("b.onnx").unlink()
    assert (
        "Using a.ONNX --target cpu, the only .onnx file" in opcheck("patch", "--target", "cpu").err
    )


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", b'{"model": 3}', b"[" * 100_000])
def test_a_damaged_record_is_ignored_with_a_note(damage):
    opcheck("scan", model(CLEAN), "--target", "cpu")
    Path(".opcheck/last.json").write_bytes(damage)
    done = opcheck("patch", "--target", "cpu")
    assert done.code == 0 and "damaged" in done.err


def test_a_changed_or_missing_model_is_noticed():
    opcheck("scan", model(), "--target", "cpu")
    model(CLEAN)
    assert "model.onnx has changed" in opcheck("patch").err
    Path("model.onnx").rename("moved.onnx")
    done = opcheck("patch", "--target", "cpu")
    assert "is gone" in done.err and "Using moved.onnx" in done.err


def test_a_folder_that_can_keep_no_record_is_no_error():
    Path(".opcheck").write_text("in the way")
    done = opcheck("scan", model(CLEAN), "--target", "cpu")
    assert (done.code, done.err) == (0, "") and "Next" not in done.out


def test_a_bare_scan_goes_on_with_the_last_model_but_a_hook_leaves_no_record(monkeypatch):
    opcheck("scan", model(FREE), "--shape", "batch=1", "--target", "dla")
    monkeypatch.setenv("PRE_COMMIT", "1")
    opcheck("scan", model(CLEAN, "other.onnx"))
    again = opcheck("scan")
    assert again.code == 1 and "Using model.onnx --target dla --shape batch=1" in again.err


def test_a_plain_scan_puts_what_is_broken_first():
    text = """(float[1,2,4,4] x) => (float[1,32] y) <int64[2] s = {1, -1}> {
        a = HardSwish(x)  y = Reshape<allowzero = 1>(a, s)
    }"""
    said = opcheck("scan", model(text), columns=100).out
    assert "findings" not in said.splitlines()[0] and said.index("fails[") < said.index("fallback[")
    assert said.endswith("--target dml\n") and "assumes a GPU" not in said


def test_bench_says_first_how_to_reach_the_board():
    opcheck("patch", model(), "--target", "dla")
    first, second, *_ = opcheck("bench", "--duration", "0.01", columns=100).out.splitlines()
    assert "the DLA: it is not here" in first and second.endswith("--target dla --on USER@JETSON")


@posix_only
def test_a_signal_that_a_library_turns_into_an_error_is_still_an_interruption():
    code = (
        "import os, time, opcheck.targets.api as api\n"
        "from opcheck.cli.main import main\n"
        "def load(*_, **__):\n"
        "    try: os.kill(os.getpid(), 15); time.sleep(60)\n"
        "    except BaseException: raise ImportError('initialization failed')\n"
        "api.scan_file = load; main()"
    )
    child = process("scan", str(model()), code=code)
    assert (child.communicate()[1].strip(), child.returncode) == (b"Interrupted.", 143)


def test_several_models_each_take_the_sizes_that_they_have():
    models = model(FREE), model(CLEAN, "fixed.onnx")
    done = opcheck("scan", *models, "--target", "dla", "--shape", "batch=1", "--json")
    assert (done.code, [len(r["findings"]) for r in done.json["targets"]]) == (1, [1, 0])
    assert opcheck("scan", *models, "--shape", "bacth=1").code == 2


def test_one_bad_file_among_several_hides_no_findings():
    Path("empty.onnx").touch()
    models = model(), model(CLEAN, "clean.onnx")
    assert opcheck("scan", *models, "--target", "dla").code == 1
    done = opcheck("scan", "empty.onnx", *models, "--target", "dla", "--json")
    assert done.code == 2 and "empty.onnx" in done.json["error"]
    found = [(report["model"], len(report["findings"])) for report in done.json["targets"]]
    assert found == [("model.onnx", 1), ("clean.onnx", 0)]


@pytest.mark.parametrize(
    ("accept", "code"),
    [
        ('["HardSwish"]', 0),
        ('["dla-unsupported-op"]', 0),
        ('[{op = "HardSwish", node = "a*", why = "cheap"}]', 0),
        ('[{op = "HardSwish", target = "dml"}]', 1),
        ('[{node = "[a]ct"}]', 1),
    ],
)
def test_accepted_findings_do_not_count(accept, code):
    settings = f'[tool.opcheck]\ntarget = "dla"\nshapes = ["batch=1"]\naccept = {accept}\n'
    Path("pyproject.toml").write_text(settings)
    done = opcheck("scan", model(FREE), "--json")
    (report,) = done.json["targets"]
    assert done.code == code and "pyproject.toml" in done.err
    assert [finding["accepted"] for finding in report["findings"]] == [code == 0]


def test_settings_for_one_model_apply_from_a_subfolder_and_yield_to_flags(monkeypatch):
    Path("pyproject.toml").write_text(
        '[tool.opcheck]\ntarget = "cpu"\n'
        '[tool.opcheck.models."nets/f*.onnx"]\ntarget = "dla"\nshapes = {x = [1, 2, 4, 4]}\n'
    )
    Path("nets").mkdir()
    monkeypatch.chdir("nets")
    reports = opcheck("scan", model(FREE, "free.onnx"), model(), "--json").json["targets"]
    assert [(r["target"], len(r["findings"])) for r in reports] == [("dla", 1), ("cpu", 0)]
    assert opcheck("scan", "free.onnx", "--target", "cpu").code == 0


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('traget = "dla"', "unknown key 'traget'"),
        ("target = 3", "list of strings"),
        ('accept = [{why = "all"}]', "needs a rule"),
        ("target = ", "not valid TOML"),
    ],
)
def test_wrong_settings_are_named(line, words):
    Path("pyproject.toml").write_text(f"[tool.opcheck]\n{line}\n")
    done = opcheck("scan", model())
    assert done.code == 2 and words in done.err


@pytest.mark.parametrize("command", ["scan --all", "inspect"])
def test_names_stay_text_in_the_terminal(command):
    done = opcheck(*command.split(), write_hostile(), "--target", "dla")
    assert "\x1b" not in done.out and "\u202e" not in done.out
    assert "".join(plain(HOSTILE).split()) in "".join(done.out.split())


@posix_only
def test_commands_survive_a_shell():
    words = ["a b", "it's", "$(touch x)", "new\nline\x1b", "模型", "*"]
    script = command_text(*words).replace("opcheck", "printf '%s\\0'", 1)
    assert script.isprintable()
    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    assert printed.decode().split("\0")[:-1] == words


def test_sizes_read_well():
    sizes = (0, 999, 1000, 99_960, 999_999, 3_600_000)
    assert list(map(byte_text, sizes)) == ["0 B", "999 B", "1.0 kB", "100 kB", "1.0 MB", "3.6 MB"]


def test_explain_takes_an_operator_a_rule_or_a_fix_in_any_case():
    operator = opcheck("explain", "hardswish", "--target", "dla").words
    assert all(
        words in operator for words in ("dla-unsupported-op", "source:", "hardswish-to-clip")
    )
    assert "cpu:" not in operator
    rule = opcheck("explain", "fallback[DLA-Reduce]", "--json").json
    assert (rule["kind"], rule["targets"][0]["rules"][0]["name"]) == ("rule", "dla-reduce")
    assert "y = HardSwish(x)" in opcheck("explain", "HARDSWISH_TO_CLIP").out


@pytest.mark.parametrize(
    ("op", "target", "words"),
    [
        ("Round", "dla", "sources differ: NVIDIA's table calls Round"),
        ("LeakyRelu", "dla", "so it is allowed"),
        ("Pad", "dla", "does not run it before TensorRT 10.4"),
        ("Pad", "dla@10.7", "The DLA runs it"),
        ("ReduceMax", "dla@jetpack5", "does not run it before TensorRT 8.6.12"),
        ("Softmax", "dla@xavier", "does not run it on Xavier"),
    ],
)
def test_explain_speaks_of_the_release_named_and_shows_conflicts(op, target, words):
    said = opcheck("explain", op, "--target", target).words
    assert words in said and "predicted" in said


def test_targets_lists_versions_and_what_builds_here():
    cpu, _, dla, *_ = opcheck("targets", "--json").json["targets"]
    assert cpu["available"] and "1.16" in [release["version"] for release in cpu["releases"]]
    assert any("jetpack5" in release["aliases"] for release in dla["releases"])


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("opcheck sc", "scan"),
        ("opcheck scan m.onnx --target dla@jet", "dla@jetpack5"),
        ("opcheck patch --skip hards", "hardswish-to-clip"),
        ("opcheck explain NonZ", "NonZero"),
    ],
)
def test_completion(typed, offered, monkeypatch, capsys):
    from opcheck.cli.main import run

    monkeypatch.setenv("_OPCHECK_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    with pytest.raises(SystemExit):
        run([])
    assert offered in capsys.readouterr().out.split()


def test_help_and_version_import_nothing_heavy():
    code = (
        "import json, sys; from opcheck.cli.main import run;"
        "run(['--help']); run(['--version']); print(json.dumps(list(sys.modules)))"
    )
    printed = process(code=code).communicate()[0].decode()
    loaded = set(json.loads(printed.splitlines()[-1]))
    assert "inspect " in printed and "opcheck 0." in printed
    assert not loaded & {"numpy", "onnx", "onnx_ir", "textual", "rich.console", "jinja2"}


@pytest.mark.parametrize(("op", "needed"), [("Relu", False), ("com.microsoft.Gelu", True)])
def test_sympy_loads_only_for_a_model_that_needs_it(op, needed):
    header = '<ir_version: 8, opset_import: ["" : 17, "com.microsoft" : 1]>'
    Path("m.onnxtxt").write_text(f"{header} g (float[n,2] x) => (float[n,2] y) {{ y = {op}(x) }}")
    code = (
        "import atexit, sys; from opcheck.cli.main import main;"
        "atexit.register(lambda: print('sympy.core' in sys.modules)); main()"
    )
    printed = process("scan", "m.onnxtxt", code=code).communicate()[0].decode()
    assert "CPU provider" in printed and printed.split()[-1] == str(needed)


@posix_only
def test_an_ascii_console_and_a_closed_pipe_change_no_exit_code():
    proto = onnx.load(model())
    proto.graph.node[1].name = "激活"
    onnx.save(proto, "model.onnx")
    arguments = ("scan", "model.onnx", "--target", "dla")
    narrow = process(*arguments, PYTHONIOENCODING="ascii", FORCE_COLOR="1", NO_COLOR="1")
    unread = process(*arguments[:3], "cpu")
    unread.stdout.close()
    out, err = narrow.communicate()
    assert (narrow.returncode, err) == (1, b"") and b"\\u6fc0" in out and b"33m" not in out
    assert (unread.stderr.read(), unread.wait()) == (b"", 0)


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_verifying_leaves_nothing_behind(number, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    code = (
        "import os, signal, time, opcheck.core.patch.checking as patch\n"
        "from opcheck.cli.main import main\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "def verify(*_):\n"
        "    assert os.listdir(os.environ['TMPDIR'])\n"
        f"    os.kill(os.getpid(), {int(number)}); time.sleep(60)\n"
        "patch.verify_patch = verify; main()"
    )
    child = process("patch", str(model()), "--target", "dla", code=code, TMPDIR=str(scratch))
    err = child.communicate()[1]
    assert child.returncode == 128 + number and b"Traceback" not in err
    assert (os.listdir(), os.listdir(scratch)) == (["model.onnx"], [])


def test_an_overflow_that_remains_is_a_finding():
    huge = "<float[1] w = {1e6}> { s = Mul(x, w)  y = HardSwish(s) }"
    write_model(Path(), f"(float[1,2,4,4] x) => (float[1,2,4,4] y) {huge}", name="huge.onnx")
    done = opcheck("patch", "huge.onnx", "-t", "dla", "--standalone", "--report", "huge.md")
    assert done.code == 1 and "fails[float16-overflow]" in done.words
    assert "float16-overflow" in Path("huge.md").read_text(encoding="utf-8")
