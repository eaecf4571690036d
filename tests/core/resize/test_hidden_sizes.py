"""Constants that hold a height, a width or a length, and others that only look so."""

import math

import numpy as np
import pytest

from opcheck.core.errors import InputError
from opcheck.core.resize.numbers import Scales
from opcheck.core.resize.sized import load_sized
from opcheck.targets import api
from tests.core.resize.test_resizing import inputs_of, numbers
from tests.support.cli import opcheck
from tests.support.models import run_ort, write_model

OLD, NEW = (32, 32), (48, 80)


def network(size, body, **constants):
    """`c` is a map of stride 4. A constant may be a function of its height and width."""
    height, width = size[0] // 4, size[1] // 4
    stored = [f"float[2,1,4,4] k = {numbers(np.sin(np.arange(32)).round(3))}"]
    for name, value in constants.items():
        data = np.asarray(value(height, width) if callable(value) else value)
        kind = "float" if data.dtype.kind == "f" else "int64"
        shape = f"[{','.join(map(str, data.shape))}]" * bool(data.ndim)
        stored.append(f"{kind}{shape} {name} = {numbers(data)}")
    return f"""(float[1,1,{size[0]},{size[1]}] x) => (float[] out) <{", ".join(stored)}> {{
        c = Conv<strides=[4,4]>(x, k)  {body}  out = Cast<to=1>(y) }}"""


def case(body, **constants):
    return pytest.param(body, constants, id=" ".join(body.split())[-60:])


FLAT = "f = Flatten<axis=2>(c)"
PEAK = f"{FLAT} at = ArgMax<axis=1>(f)"
FILLED = "s = Shape(c) z = ConstantOfShape(s) f = Add(z, n) y = Mul(c, f)"
FOLLOWED = [
    case(f"{PEAK} a = Mod(at, n) b = Div(at, n) y = Concat<axis=1>(a, b)", n=lambda h, w: w),
    case(f"{PEAK} a = Div(at, n) b = Mul(a, n) y = Sub(at, b)", n=lambda h, w: w),
    case(
        "f = Flatten(c) at = ArgMax<axis=1>(f) a = Mod(at, n) b = Div(a, m) y = Mul(b, stride)",
        n=lambda h, w: h * w,
        m=lambda h, w: w,
        stride=4,
    ),
    case("s = ReduceSum(c, a) y = Div(s, n)", a=[2, 3], n=lambda h, w: h * w - 1.0),
    case("s = ReduceSum(c, a) y = Mul(n, s)", a=[3], n=lambda h, w: 1 / w),
    case(
        "m = ReduceMean<axes=[2,3]>(c) s = Mul(m, n) y = Div(s, less)",
        n=lambda h, w: h * w * 1.0,
        less=lambda h, w: h * w - 1.0,
    ),
    case("m = ReduceMean<axes=[2]>(c) y = Mul(m, n)", n=lambda h, w: h / (h - 1)),
    case(f"{FLAT} t = Transpose(f) g = MatMul(f, t) y = Div(g, n)", n=lambda h, w: 2.0 * h * w),
]
INNOCENT = [
    case(
        "s = Sigmoid(c) p = Add(s, grid) y = Mul(p, stride)",
        grid=lambda h, w: np.arange(w * 1.0),
        stride=4.0,
    ),
    case("e = Exp(c) y = Mul(e, stride)", stride=4.0),
    case(FILLED, n=4.0),
    case("a = Add(c, n) b = Clip(a, zero, six) y = Div(b, six)", n=3.0, zero=0.0, six=6.0),
    case("e = Exp(c) y = Mul(e, anchor)", anchor=[[[10.0]], [[13.0]]]),
    case("s = Sigmoid(c) y = Mul(s, stride)", stride=4.0),
    case("a = Div(c, n) y = Erf(a)", n=math.sqrt(2)),
    case("a = Mul(c, n) b = Add(a, e) y = Greater(b, t)", n=0.2, e=1e-5, t=0.45),
    case("y = Mul(c, gamma)", gamma=0.7312894),
    case("y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)"),
    case("p = Pad(c, n) y = MaxPool<kernel_shape=[1,5]>(p)", n=[0, 0, 0, 4, 0, 0, 0, 0]),
    case("y = Slice(c, a, b, at)", a=[1], b=lambda h, w: [w - 1], at=[3]),
    case(f"{FLAT} y, at = TopK(f, n)", n=[5]),
]
HIDDEN = [
    case(FILLED, n=lambda h, w: w * 1.0),
    case("y = Mul(c, n)", n=lambda h, w: w * 4.0),
    case("s = Sigmoid(c) y = Div(s, n)", n=lambda h, w: w * 1.0),
    case("y = Mul(c, n)", n=lambda h, w: 2 / (w - 1)),
    case("y = Mul(c, n)", n=lambda h, w: 0.3 * w),
    case("t = Tanh(c) y = Mul(t, n)", n=lambda h, w: w / 2),
    case("e = Exp(c) y = Mul(e, n)", n=lambda h, w: w * 4.0),
    case("y = Mul(c, n)", n=lambda h, w: (h * w) ** 0.3),
    case("y = Sub(c, n)", n=lambda h, w: math.log(h * w)),
    case("y = Add(c, n)", n=lambda h, w: h + w + 5.0),
    case("y = Add(c, n)", n=lambda h, w: np.full((h, w), 1 / w)),
    case("y = Add(c, n)", n=lambda h, w: np.arange(h * w * 1.0).reshape(h, w)),
    case("y = Mul(c, n)", n=lambda h, w: np.arange(w) * 56.0 / w),
    case("a = ArgMax<axis=3>(c) y = Mul(a, n)", n=lambda h, w: 400 // w),
    case("y = Clip(c, , n)", n=lambda h, w: 4.0 * w - 1),
    case(f"{FLAT} y, at = TopK(f, n)", n=lambda h, w: [h * w * 3 // 10]),
    case("y = Slice(c, a, n, at)", a=[0], n=lambda h, w: [w // 4], at=[3]),
    case("y = Slice(c, a, b, at, n)", a=[0], b=[99999999], at=[3], n=lambda h, w: [w // 2]),
    case("y = Pad(c, n)", n=lambda h, w: [0] * 7 + [-w % 7]),
    case("y = Concat<axis=3>(c, n)", n=lambda h, w: np.zeros((1, 2, h, 24 - w))),
    case("m = GlobalMaxPool(c) y = Expand(m, n)", n=lambda h, w: [1, 2, h, w]),
    case("m = GlobalMaxPool(c) y = Sub(m, n)", n=lambda h, w: np.arange(w * 1.0)),
    case("y = Resize(c, , n)", n=lambda h, w: [1, 1, 1, 56 / w]),
    case("s = ReduceSum(c, a) y = Div(s, n)", a=[3], n=lambda h, w: w + 2.0),
    case("p = Pad(c, n) y = MaxPool<kernel_shape=[1,3], strides=[1,7]>(p)", n=[0, 0, 0, 1] * 2),
    case("y = Trilu(c, n)", n=lambda h, w: w // 2),
    case("y = AveragePool<kernel_shape=[4,4], strides=[4,4]>(c)"),
    case("m = GlobalMaxPool(c) y = Clip(m, , n)", n=lambda h, w: 8.0 * w - 1),
]


@pytest.mark.parametrize(("body", "constants"), FOLLOWED + INNOCENT)
def test_the_result_is_the_export_at_the_new_size(tmp_path, body, constants):
    path = write_model(tmp_path, network(OLD, body, **constants))
    export = write_model(tmp_path, network(NEW, body, **constants), name="export.onnx")
    feeds = inputs_of(export)
    for shape in ("x=1x1x48x80", "x=1x1xHxW"):
        (got,) = run_ort(load_sized(path, [shape]).model, feeds)
        np.testing.assert_allclose(got, run_ort(export, feeds)[0], 1e-5, strict=True)


@pytest.mark.parametrize(("body", "constants"), HIDDEN)
def test_what_may_hold_the_size_needs_consent(tmp_path, body, constants):
    path = write_model(tmp_path, network(OLD, body, **constants))
    with pytest.raises(InputError, match=r"at node_of_\w+ .* --allow-approximate"):
        load_sized(path, ["x=1x1x48x80"])
    steps = load_sized(path, ["x=1x1x48x80"], approximate=True).steps
    assert any(step.name == "resize-by-assumption" and step.notes for step in steps)


def test_the_top_of_a_pixel_may_be_the_last_place_on_a_map(tmp_path):
    path = write_model(tmp_path, network((256, 256), "y = Div(c, n)", n=255.0))
    with pytest.raises(InputError, match="old size 256"):
        load_sized(path, ["x=1x1x320x320"])


def test_one_side_of_a_square_may_stay(tmp_path):
    text = network(
        OLD,
        "h = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) y = Resize(h, , n)",
        n=[1.0, 1, 2, 2],
    )
    (output,) = load_sized(write_model(tmp_path, text), ["x=1x1x48x32"]).model.graph.outputs
    assert output.shape == [1, 2, 12, 8]


def test_a_batch_leaves_the_numbers_alone(tmp_path):
    path = write_model(tmp_path, network(OLD, "y = Mul(c, n)", n=32.0))
    assert load_sized(path, ["x=3x1x32x32"]).resizing


def test_each_assumption_is_listed(tmp_path):
    path = write_model(tmp_path, network(OLD, "a = Mul(c, n) y = Add(a, m)", n=32.0, m=63.0))
    with pytest.raises(InputError, match=r"'n' \(32\).* first of 2"):
        api.patch(path, "cpu", shapes="x=1x1x48x80")
    flags = "--target", "cpu", "--shape", "x=1x1x48x80", "--allow-approximate"
    said = opcheck("patch", str(path), *flags).words
    assert "'n' (32)" in said and "'m' (63)" in said


def test_an_unknown_operator_stops_it(tmp_path):
    text = '<ir_version: 8, opset_import: ["" : 17, "my" : 1]>' + network(OLD, "y = my.Decode(c)")
    with pytest.raises(InputError, match="not known to work alike at every size"):
        load_sized(write_model(tmp_path, text), ["x=1x1x48x80"])


def test_a_body_is_read_too(tmp_path):
    body = """m = ReduceMax<keepdims=0>(c) on = Greater(m, m)
        y = If(on) <then_branch = t () => (float[] a) { a = Div(m, n) },
                    else_branch = e () => (float[] b) { b = Neg(m) }>"""
    with pytest.raises(InputError, match="its Div"):
        load_sized(write_model(tmp_path, network(OLD, body, n=64.0)), ["x=1x1x48x80"])


def test_functions_of_a_size_do_not_pass_for_plain_numbers():
    random = np.random.default_rng(0)
    forms = (math.sqrt, math.log, lambda n: 1 / n, lambda n: n / (n + 1), lambda n: n**0.7)
    for size in random.integers(11, 2000, 60).tolist():
        scales = Scales({size}, {size}, {3, 64}, {size})
        for form in forms:
            assert scales.why_size_dependent(np.float32([form(size)])), (size, form(size))
            assert scales.why_size_dependent(np.float32([form(size) * math.pi]))


@pytest.mark.parametrize(
    ("table", "is_doubted"),
    [
        ([10, 13, 16, 30, 33, 23], False),
        ([0.485, 0.456, 0.406], False),
        (np.array([10, 13, 16, 30, 33, 23]) / 416, True),
        (np.linspace(0, 415, 8), True),
    ],
)
def test_short_tables(table, is_doubted):
    sizes = {416, 52, 26, 13}
    assert (
        bool(Scales(sizes, sizes, {3}, {416}).why_size_dependent(np.float32(table))) is is_doubted
    )
