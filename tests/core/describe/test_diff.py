"""One edit is one entry, and new names or another order are none."""

import numpy as np
import onnx
import pytest

import opcheck as api
from opcheck.core.verify import matching
from tests.support.cli import HOSTILE, opcheck
from tests.support.edits import disguised, edited, retrained
from tests.support.models import parse
from tests.support.networks import conv, network, saved

PLAIN = """(float[n,4] x) => (float[n,4] y) <float[4] w = {1, 2, 3, 4}, float k = {2}> {
    a = LeakyRelu(x)  b = Mul(a, w)  c = Sub(b, x)  d = Div(c, k)  y = Tanh(d)
}"""
SPLITTING = "(float[6] x) => (float[?] y) { y, b = Split(x) }"
HALVES = """(float[6] x) => (float[3] y) {
    a, b = Split(x)  c = Relu(a)  y = Sub(c, b)
}"""
PARALLEL = """(float[2] x) => (float[4] y) <float[2] v = {1, 2}, float[2] w = {3, 4}> {
    a = Mul(x, v)  b = Mul(x, w)  y = Concat<axis = 0>(a, b)
}"""
TWINS = """(float[4] x) => (float[4] y) {
    a = Relu(x)  b = Relu(x)  c = Neg(a)  d = Tanh(b)  y = Sub(c, d)
}"""
DRAWING = """(float[4] x) => (float[4] y) {
    a = RandomNormalLike(x)  b = RandomNormalLike(x)  c = Max(a, b)  y = Sub(c, b)
}"""
BRANCHING = """(float[4] x, bool c) => (float[4] y) {
    a = Abs(x)
    y = If(c) <then_branch = t () => (float[4] u) { u = Elu<alpha = 2.0>(a) },
               else_branch = e () => (float[4] v) { v = Neg(x) }>
}"""


def blocks(count, without=None):
    """Residual blocks that differ only in their weights."""
    lines, last = [], "x"
    for n in (n for n in range(count) if n != without):
        lines += [conv(f"a{n}", last, f"w{n}"), f"b{n} = LeakyRelu<alpha = 0.5>(a{n})"]
        lines += [f"c{n} = Sigmoid(b{n})", f"d{n} = Add(c{n}, {last})"]
        last = f"d{n}"
    weights = {f"w{n}": (2, 2, 3, 3) for n in range(count)}
    proto = network("1,2,4,4", f"{' '.join(lines)} y = Relu({last})", **weights)
    if without is not None:
        del proto.graph.initializer[without]
    return proto


def entries(old, new):
    return [(c.kind, c.before, c.after) for c in api.diff(old, new).changes]


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        (PLAIN, "Mul(a, w)", "Mul(w, a)", None),
        (PLAIN, "LeakyRelu", "LeakyRelu<alpha = 0.01>", None),
        (PLAIN, ", float k = {2}> {", "> { k = Constant<value_float = 2.0>()", None),
        (PLAIN, "b = Mul(a, w)", "v = Identity(w)  b = Mul(a, v)", None),
        (PLAIN, "LeakyRelu", "LeakyRelu<alpha = 0.5>", ("attribute", "alpha 0.01", "alpha 0.5")),
        (PLAIN, "k = {2}", "k = {3}", ("constant", "float32 2", "float32 3")),
        (PLAIN, "3, 4}", "3, 5}", ("weight", "float32 [1,2,3,4]", "float32 [1,2,3,5]")),
        (PLAIN, "Tanh", "Sigmoid", ("node", "Tanh", "Sigmoid")),
        (PLAIN, "y = Tanh(d)", "e = Tanh(d) y = Tanh(e)", ("node", None, "Tanh")),
        (PLAIN, "a = LeakyRelu(x)  b = Mul(a,", "b = Mul(x,", ("node", "LeakyRelu", None)),
        (PLAIN, "Sub(b, x)", "Sub(x, b)", ("edge", "b, x", "x, b")),
        (PLAIN, "Sub(b, x)", "Sub(b, a)", ("edge", "x", "a")),
        (PLAIN, "(float[n,4] x)", "(float[1,4] x)", ("input", "float32 n x 4", "float32 1x4")),
        (PLAIN, "y) <", "y, float[n,4] c) <", ("output", None, "float32 n x 4")),
        (PLAIN, " y", " out", ("output", "y float32 n x 4", "out float32 n x 4")),
        (PLAIN, "k = {2}", "k = {2}, float j = {1}", ("weight", "0", "1")),
        (SPLITTING, "y, b =", "y, b, c =", ("attribute", "results 2", "results 3")),
        (PARALLEL, "(a, b)", "(b, a)", ("edge", "a, b", "b, a")),
        (TWINS, "Tanh(b)", "Tanh(a)", ("edge", "b", "a")),
        (TWINS, "a = Relu(x)  b = Relu(x)", "b = Relu(x)  a = Relu(x)", None),
        (DRAWING, "Sub(c, b)", "Sub(c, a)", ("edge", "b", "a")),
        (DRAWING, "Sub(c, b)", "Sub(c,b)", None),
        (PLAIN, "Tanh", "ours.Tanh", ("node", "Tanh", "ours.Tanh")),
        (BRANCHING, "2.0", "3.0", ("attribute", "alpha 2", "alpha 3")),
        (BRANCHING, "Neg(x)", "Neg(a)", ("edge", "x", "a")),
    ],
)
def test_one_edit_is_one_entry(text, old, new, expected):
    other = parse(text.replace(old, new))
    assert old in text and entries(parse(text), other) == [expected] * bool(expected)
    kinds = [change.kind for change in api.diff(parse(text), disguised(other)).changes]
    assert kinds == ([expected[0]] if expected else [])


def test_edges_whose_names_moved_with_them_are_told_by_their_origin():
    found = entries(parse(HALVES), parse(HALVES.replace("a, b =", "b, a =")))
    assert found[0] == ("edge", "result 0 of Split", "result 1 of Split")


def test_an_inner_declaration_counts_only_where_it_contradicts_the_other():
    def declaring(text, declaration):
        return parse(text.replace("k = {2}", f"k = {{2}}, {declaration} b"))

    right = declaring(PLAIN, "float[n,4]")
    assert entries(right, declaring(PLAIN, "float16[n,4]")) == [
        ("declared", "float32 n x 4", "float16 n x 4")
    ]
    assert len(entries(right, declaring(PLAIN, "float[n,5]"))) == 1
    assert entries(right, parse(PLAIN)) == entries(right, declaring(PLAIN, "float[?,4]")) == []
    wider = declaring(PLAIN.replace("(float[n,4] x)", "(float[1,n,4] x)"), "float[1,n,4]")
    assert [kind for kind, *_ in entries(right, wider)] == ["input"]


def test_the_header_and_an_output_with_its_nodes():
    other = parse(PLAIN.replace("y) <", "y, float[n,4] p) <").replace("y =", "p = Exp(d) y ="), 18)
    other.metadata_props.add(key="licence", value="ours")
    output, opset, metadata = api.diff(parse(PLAIN), other).changes
    assert (output.name, output.size) == ("p", "+1 node: Exp")
    assert (opset.before, opset.after, metadata.name) == ("17", "18", "licence")


@pytest.mark.parametrize("seed", range(8))
def test_separate_edits_stay_apart_under_new_names_and_weights(seed):
    model = blocks(12)
    other, made = edited(retrained(model), 4, seed)
    kinds = [change.kind for change in api.diff(model, disguised(other, seed)).changes]
    assert len(made) == 4 and sorted(kinds) == sorted([*made, "weight"])


def test_a_block_that_is_gone_shifts_no_other():
    (change,) = api.diff(blocks(9), disguised(blocks(9, without=3))).changes
    assert (change.size, len(change.before.split(", ")), change.after) == ("-4 nodes", 4, None)


def test_verify_names_the_first_wrong_tensor_after_other_edits():
    other = blocks(6)
    other.graph.node[2].output[0] = "copied"
    other.graph.node.insert(3, onnx.helper.make_node("Identity", ["copied"], ["c0"]))
    assert api.verify(blocks(6), disguised(other)).exit_code == 0
    other.graph.node[18].attribute[0].f = 0.25
    assert api.verify(blocks(6), disguised(other)).verification.first_difference == "b4"


def test_the_size_of_a_change_of_weights():
    model, other = blocks(8), blocks(8)
    for weight in other.graph.initializer:
        data = onnx.numpy_helper.to_array(weight) * np.float32(1.25)
        weight.CopyFrom(onnx.numpy_helper.from_array(data, weight.name))
    (change,) = api.diff(model, other).changes
    assert (change.name, change.relative) == ("8 of 8 layers", pytest.approx(0.25))


def test_the_work_grows_with_the_nodes(monkeypatch):
    def steps(count):
        visits, number = [], matching._Likeness._number
        with monkeypatch.context() as patching:
            patching.setattr(
                matching._Likeness, "_number", lambda *a: visits.append(1) or number(*a)
            )
            api.diff(blocks(count), disguised(edited(retrained(blocks(count)), count // 5)[0]))
        return len(visits)

    assert steps(200) < 12 * steps(20)


def test_folders_differ_in_any_model_or_setting(tmp_path):
    def folder(name, files):
        (root := tmp_path / name).mkdir()
        for file, content in files.items():
            is_text = isinstance(content, str)
            (root / file).write_bytes(content.encode() if is_text else content.SerializeToString())
        return root

    model, other = parse(PLAIN), parse(PLAIN.replace("Tanh", "Exp"))
    files = {"model.onnx": model, "model_int8.onnx": model, "config.json": '{"a": 1, "b": 2}'}
    old = folder("old", files | {"vocab.txt": "a\nb"})
    same = files | {"config.json": '{"b": 2,\n"a": 1}', "vocab.txt": "a\r\nb"}
    assert entries(old, folder("same", same)) == []
    edits = {"model_int8.onnx": other, "config.json": '{"a": 3, "b": 2}', "vocab.txt": "b\na"}
    assert entries(old, folder("edited", files | edits)) == [
        ("node", "Tanh", "Exp"),
        ("setting", "1", "3"),
        ("setting", "2 lines", "2 lines"),
    ]
    whole, half = folder("whole", files), folder("half", {"model_fp16.onnx": model})
    assert entries(whole, half).count(("part", "a file", None)) == 2


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(model := blocks(30), "a.onnx")
    same = opcheck("diff", "a.onnx", saved(disguised(model), "b.onnx"))
    assert same.code == 0 and "are the same model" in same.out
    for number, node in enumerate(model.graph.node[1::4]):
        node.name, node.attribute[0].f = HOSTILE, number + 1
    model.doc_string = HOSTILE
    cut, whole = (opcheck("diff", "a.onnx", saved(model, "b.onnx"), flag) for flag in ("--", "-v"))
    assert cut.code == 1 and len(cut.out.splitlines()) <= 25 and "\x1b" not in cut.out
    assert whole.out.count("attribute LeakyRelu") == 30
    listed = opcheck("diff", "a.onnx", "b.onnx", "--json").json["changes"]
    assert len(listed) == 31 and {"kind", "name", "before", "after"} <= listed[0].keys()
    assert opcheck("diff", "a.onnx", "none.onnx").code == 2
