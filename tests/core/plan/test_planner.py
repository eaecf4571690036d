"""The planner chains fixes, prefers the cheapest, and keeps only the regions that gain."""

import onnx_ir as ir
import pytest

from opcheck.core.errors import InputError, InternalError
from opcheck.core.io.prepare import prepare
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.planner import plan
from opcheck.core.plan.scan import scan
from opcheck.core.rewrite.draft import require
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.target.protocol import Traits
from opcheck.targets.registry import resolve
from tests.support.models import prepared
from tests.support.toy_target import Toy, ToyClock, planted, use_only


def chain(*ops):
    body = " ".join(f"t{i + 1} = {op}(t{i})" for i, op in enumerate(ops))
    return prepared(f"(float[2,3] t0) => (float[2,3] t{len(ops)}) {{ {body} }}")


def becomes(name, op, *ops, exactness=Exactness.EXACT):
    """The planner never runs a model, so these need not be true."""

    def rewrite(node, draft):
        value = node.inputs[0]
        for each in ops:
            value = draft.op(each, value)
        return [value]

    return planted(name, op, rewrite, exactness)


def ops_of(model):
    return [node.op_type for node in model.graph]


def test_fixes_are_chained_until_the_target_accepts(monkeypatch):
    use_only(monkeypatch, becomes("a", "Sin", "Cos", "Relu"), becomes("b", "Cos", "Tanh"))
    result = plan(chain("Abs", "Sin", "Abs"), Toy(refuses=("Sin", "Cos")))
    assert ops_of(result.model) == ["Abs", "Tanh", "Relu", "Abs"]
    assert [(fix.name, fix.nodes) for fix in result.fixes] == [
        ("a", ("node_of_t2",)),
        ("b", ("node_of_t2",)),
    ]


def test_a_cycle_of_fixes_ends_and_leaves_no_trace(monkeypatch):
    use_only(monkeypatch, becomes("a", "Sin", "Cos"), becomes("b", "Cos", "Sin"))
    model = chain("Sin")
    assert not plan(model, Toy(refuses=("Sin", "Cos"))).steps
    assert scan(model, Toy(refuses=("Sin", "Cos"))).findings[0].fix is None
    assert len(model.graph.inputs[0].uses()) == 1


def test_the_most_exact_then_the_smallest_fix_wins(monkeypatch):
    use_only(
        monkeypatch,
        becomes("long", "Sin", "Abs", "Abs", "Abs"),
        becomes("short", "Sin", "Abs", "Abs"),
        becomes("loose", "Sin", "Abs", exactness=Exactness.ROUNDING),
    )
    assert [fix.name for fix in plan(chain("Sin"), Toy(refuses=("Sin",))).fixes] == ["short"]


def test_an_approximate_fix_is_named_but_needs_consent(monkeypatch):
    use_only(monkeypatch, becomes("near", "Sin", "Tanh", exactness=Exactness.APPROXIMATE))
    model, target = chain("Sin"), Toy(refuses=("Sin",))
    (finding,) = scan(model, target).findings
    assert (finding.fix, finding.exactness) == ("near", Exactness.APPROXIMATE)
    assert not plan(model, target).steps
    assert plan(model, target, Choices(allow_approximate=True)).steps


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        (["Abs", "Sin", "Exp", "Abs"], ["Abs", "Sin", "Exp", "Abs"]),
        (["Abs", "Exp", "Sin", "Exp", "Abs"], ["Abs", "Exp", "Sin", "Exp", "Abs"]),
        (["Abs", "Sin", "Sin", "Abs"], ["Abs", "Tanh", "Tanh", "Abs"]),
        (["Sin", "Abs", "Exp", "Sin"], ["Tanh", "Abs", "Exp", "Sin"]),
    ],
    ids=["no gain alone", "an island", "both neighbours", "one region of two"],
)
def test_regions_are_kept_or_dropped_whole(monkeypatch, ops, expected):
    use_only(monkeypatch, becomes("a", "Sin", "Tanh"))
    assert ops_of(plan(chain(*ops), Toy(refuses=("Sin", "Exp"))).model) == expected


def test_a_failing_node_is_repaired_even_onto_the_fallback(monkeypatch):
    use_only(monkeypatch, becomes("a", "Sin", "Exp"))
    result = plan(chain("Abs", "Sin", "Abs"), Toy(refuses=("Exp",), breaks_on=("Sin",)))
    assert ops_of(result.model) == ["Abs", "Exp", "Abs"]


def test_findings_are_ranked_by_what_they_cost():
    report = scan(chain("Exp", "Abs", "Sin", "Abs", "Cos"), Toy(("Exp", "Sin"), ("Cos",)))
    assert [(f.op, f.hand_overs, f.transfer_bytes) for f in report.findings] == [
        ("Cos", 0, 0),
        ("Sin", 2, 48),
        ("Exp", 1, 24),
    ]
    assert (report.partitions, report.transfer_bytes) == (2, 72)


def test_parallel_branches_share_a_partition():
    model = prepared(
        "(float[2] x) => (float[2] y)"
        "{ a = Abs(x) b = Sin(a) c = Sin(a) d = Abs(b) e = Abs(c) y = Add(d, e) }"
    )
    report = scan(model, Toy(refuses=("Sin",)))
    assert (report.partitions, len(report.transfers)) == (2, 3)


@pytest.mark.parametrize(
    ("perms", "expected"),
    [
        (["1,2,0", "2,0,1"], []),
        (["1,0,2", "0,2,1", "1,0,2"], ["Transpose"]),
        (["1,0,2"], ["Reshape"]),
        (["1,0,2", "1,0,2"], []),
    ],
)
def test_faster_simplifies_transposes_that_already_run(perms, expected):
    body = " ".join(f"t{i + 1} = Transpose<perm=[{p}]>(t{i})" for i, p in enumerate(perms))
    model = prepared(
        f"(float[1,3,4] x) => (float[?,?,?] y) {{ t0 = Abs(x) {body} y = Abs(t{len(perms)}) }}"
    )
    assert not plan(model, Toy()).steps
    assert "--faster" in scan(model, Toy()).notes[0]
    assert ops_of(plan(model, Toy(), Choices(faster=True)).model) == ["Abs", *expected, "Abs"]


def test_a_misspelt_fix_is_refused_with_a_suggestion():
    with pytest.raises(InputError, match="Did you mean merge-transposes"):
        Choices(skip=frozenset({"merge-transpose"}))


def test_a_finding_without_a_fix_says_why(monkeypatch):
    picky = planted("picky", "Cos", lambda node, draft: require(False, "it is too round"))
    use_only(monkeypatch, becomes("a", "Sin", "Tanh"), becomes("b", "Neg", "Exp"), picky)
    report = scan(chain("Abs", "Sin", "Exp", "Cos", "Neg"), Toy(("Sin", "Exp", "Cos", "Neg")))
    assert {f.op: (f.fix, f.why_no_fix) for f in report.findings} == {
        "Sin": (None, "a repair would save no copy"),
        "Exp": (None, "no fix turns this Exp into what the target runs"),
        "Cos": (None, "picky: it is too round"),
        "Neg": (None, "b: the Exp that it makes is refused too (it is refused)"),
    }


def test_a_very_large_model_gets_the_plans_fixes_without_the_plan(monkeypatch):
    use_only(monkeypatch, becomes("a", "Sin", "Tanh"), becomes("b", "Cos", "Tanh"))
    model, target = chain("Abs", "Cos", "Abs", "Exp", "Sin", "Exp"), Toy(("Sin", "Exp", "Cos"))
    planned = scan(model, target).findings
    monkeypatch.setattr("opcheck.core.plan.remedies._MOST_PLANNED", 5)
    monkeypatch.delattr("opcheck.core.plan.remedies.preview")
    outlined = scan(model, target).findings
    assert [f.fix for f in outlined] == [f.fix for f in planned] == ["b", None, None, None]
    assert "only `patch` works out" in next(f for f in outlined if f.op == "Sin").why_no_fix


def test_a_bug_in_a_fix_is_called_one(monkeypatch):
    use_only(monkeypatch, planted("buggy", "Sin", lambda node, draft: [node.inputs[1]]))
    with pytest.raises(InternalError, match=r"bug in opcheck.*buggy.*node_of_t1.*IndexError"):
        scan(chain("Sin"), Toy(refuses=("Sin",)))


@pytest.mark.parametrize(
    ("weights", "node"),
    [("int64[3] k = {0,1,1}", "Pad(x, k)"), ("int64[1] k = {0}", "DepthToSpace<blocksize=3>(x)")],
)
def test_an_invalid_node_is_declined_as_such(weights, node):
    model = prepared(f"(float[1,10,4,4] x) => (float[?,?,?,?] y) <{weights}> {{ y = {node} }}")
    (finding,) = scan(model, Toy(refuses=("Pad", "DepthToSpace"))).findings
    assert finding.fix is None and "node_of_y is invalid" in finding.why_no_fix


def test_a_targets_times_outrank_the_count_of_nodes(monkeypatch):
    use_only(monkeypatch, becomes("short", "Sin", "Tanh"), becomes("quick", "Sin", "Abs", "Abs"))
    traits = Traits(clock=ToyClock({"Tanh": 9.0}))
    assert ops_of(plan(chain("Sin"), Toy(("Sin",))).model) == ["Tanh"]
    assert ops_of(plan(chain("Sin"), Toy(("Sin",), traits=traits)).model) == ["Abs", "Abs"]


@pytest.mark.parametrize(("passes", "left"), [((), 1), (("fold-pads",), 0)])
def test_only_the_passes_that_a_target_names_are_run(monkeypatch, passes, left):
    use_only(monkeypatch)
    model = prepared(
        "(float[1,1,4,4] x, float[1,1,3,3] w) => (float[1,1,4,4] y)"
        "<int64[8] p = {0,0,1,1,0,0,1,1}> { a = Pad(x, p) y = Conv(a, w) }"
    )
    assert len(plan(model, Toy(("Pad",), traits=Traits(passes=passes))).placement.reasons) == left


def test_a_repair_that_multiplies_a_fallback_is_dropped():
    model = prepared("(float[n] x) => (float[1] y) { s = ReduceSum(x) c = Ceil(s) y = Relu(c) }")
    assert len(plan(model, resolve("dla")).model.graph) <= 5


def test_scan_names_the_lowering_of_the_ir_version():
    model = chain("Abs")
    model.ir_version = 10
    assert [f.fix for f in scan(model, resolve("dml@1.16")).findings] == ["lower-ir-version"]


def test_a_second_plan_finds_nothing_after_a_change_of_opset():
    mode = 'coordinate_transformation_mode="half_pixel_symmetric"'
    model = prepared(
        "(float16[n,1,12,4] x) => (float16[?,?,?,?] y)"
        "<float[4] a = {1,1,0.5,0.5}, float[4] b = {1,1,0.6,0.5}>"
        f'{{ s = Resize<{mode}, mode="linear">(x, "", a) t = Concat<axis=-1>(s, s)'
        f'y = Resize<{mode}, nearest_mode="round_prefer_ceil">(t, "", b) }}',
        19,
    )
    first = plan(model, target := resolve("dml@1.16"))
    assert first.steps and not plan(prepare(ir.from_proto(ir.to_proto(first.model))), target).steps


def test_a_large_model_without_sizes_is_not_planned_and_names_the_same_fixes(monkeypatch):
    blocks = " ".join(
        f"a{i} = Relu(t{i}) b{i} = HardSigmoid(a{i}) t{i + 1} = Tanh(b{i})" for i in range(70)
    )
    tail = "e = Erf(t70) n = Neg(e) y = Erf(n)"
    model = prepared(f"(float[1,2,h,w] t0) => (float[1,2,h,w] y) {{ {blocks} {tail} }}")
    target = resolve("dla")
    planned = scan(model, target, planned=plan(model, target))
    monkeypatch.setattr("opcheck.core.plan.remedies.preview", None)
    named = [
        {(f.node, f.fix, f.exactness, f.added_nodes) for f in report.findings if f.node}
        for report in (planned, scan(model, target))
    ]
    assert named[0] == named[1]
    assert {fix for _, fix, *_ in named[0]} == {"hardsigmoid-to-clip", None}


def test_a_failing_node_that_stays_on_the_fallback_gets_only_the_repair_that_it_needs():
    model = prepared("""(float[1,2,4,4] x) => (float[1,2,4,4] y) <float s = {0.5}, uint8 z = {3}> {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }""")
    whole, pinned = (
        plan(model, resolve("dla"), Choices(pin=pin)) for pin in ((), ("DequantizeLinear",))
    )
    assert "round-by-folding" in {fix.name for fix in whole.fixes}
    assert {fix.name for fix in pinned.fixes} == {"quantize-in-floats", "pin-to-fallback"}
    assert not pinned.placement.failing_names()


def test_a_scan_of_a_large_model_names_the_fixes_of_the_whole_plans():
    """It stops at the first cut, and adds approximate fixes to the repairs that it has made."""
    blocks = " ".join(
        f"a{i} = Relu(t{i}) b{i} = Sin(a{i}) t{i + 1} = Tanh(b{i})" for i in range(34)
    )
    model = prepared(f"""(float[1,2,4,4] x) => (float[1,2,4,4] y)
        <float s = {{0.5}}, uint8 z = {{3}}> {{ r = Relu(x) e = Erf(r) t0 = Tanh(e) {blocks}
        n = Sin(t34) q = QuantizeLinear(n, s, z) d = DequantizeLinear(q, s, z) y = Sin(d) }}""")
    target = resolve("dla")
    quick, whole = (
        {f.node: (f.fix, f.added_nodes) for f in scan(model, target, planned=planned).findings}
        for planned in (None, plan(model, target))
    )
    assert quick == whole and quick["node_of_q"][0] not in (None, "pin-to-fallback")
