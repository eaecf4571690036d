"""The estimate against published times, and what the planner does with it."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import opcheck as api
from opcheck.core.errors import InputError
from opcheck.core.graph.marks import KEY, Mark, match_nodes, read_marks, write_marks
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.planner import plan
from opcheck.core.plan.scan import scan
from opcheck.targets.registry import resolve
from tests.support.cli import opcheck
from tests.support.networks import conv, ints, network, ready, saved

DLA, INT8 = resolve("dla"), resolve("dla", {"precision": "int8"})
POINTS = json.loads((Path(__file__).parents[3] / "benchmarks/latency/points.json").read_text())
W = (32, 32, 3, 3)
# Nothing repairs a Sin in FP16.
ISLAND = f"{conv('a', 'x')} b = Sin(a) c = Softmax<axis=1>(b) d = Sin(c) {conv('y', 'd')}"
SLOW_RESIZE = (
    f"{ints('s', 1, 32, 128, 128)}"
    'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(a, "", "", s)'
)
SLOW_REPAIR = f"{conv('a', 'x')} {SLOW_RESIZE}"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_of(body):
    return network("1,32,32,32", body, w=W)


def patched(*flags, model="model.onnx", output="out.onnx"):
    return opcheck("patch", model, "-t", "dla", "-o", output, "--json", *flags).json


def test_single_layers_are_within_their_range_of_the_published_times():
    inside = []
    for point in (point for point in POINTS["points"] if "conv" in point):
        channels, filters, group, k, s, side = point["conv"]
        body = f"t = Conv<group={group}, strides=[{s},{s}], pads={[k // 2] * 4}>(x, w) y = Relu(t)"
        proto = network(f"1,{channels},{side},{side}", body, w=(filters, channels // group, k, k))
        found = scan(ready(proto), INT8 if point["precision"] == "int8" else DLA).estimate
        inside.append(found.low_ms <= point["ms"] <= found.high_ms)
    assert len(inside) > 20 and np.mean(inside) >= 0.9


def test_the_parts_add_up_and_the_other_precision_is_told():
    model = ready(model_of(ISLAND))
    report, narrow = scan(model, DLA), scan(model, INT8)
    found = report.estimate
    parts = found.device_ms + found.fallback_ms + found.hand_over_ms
    assert found.ms == pytest.approx(parts, rel=1e-3)
    assert found.fallback_only_ms < found.low_ms < found.ms < found.high_ms
    assert "AGX Orin" in found.basis and "not measured" in found.basis
    assert narrow.estimate.ms < found.other_precision_ms < found.ms
    assert any("lower bound" in note for note in narrow.notes)


def test_a_layer_kept_in_float16_costs_time_in_an_int8_engine():
    model = ready(model_of(f"{conv('a', 'x')} {conv('b', 'a')} {conv('y', 'b')}"))
    least = scan(model, INT8).estimate.ms
    write_marks(model, Mark.FLOAT16, ["B"])
    mixed = scan(model, INT8).estimate
    assert least < mixed.ms < scan(model, DLA).estimate.ms and mixed.costliest[0].node == "B"


def test_there_is_no_estimate_without_data_sizes_or_a_model_that_runs():
    xavier = scan(ready(model_of(ISLAND)), resolve("dla@xavier"))
    assert xavier.work and not xavier.estimate and any("Xavier" in n for n in xavier.notes)
    free = scan(ready(network("n,32,8,8", ISLAND, w=W)), DLA)
    assert free.work is None and free.estimate is None
    assert scan(ready(model_of(ISLAND)), resolve("dla", {"standalone": True})).estimate is None
    assert scan(ready(model_of(ISLAND)), resolve("cpu")).estimate is None


def test_an_island_is_pinned_and_scan_and_a_second_patch_honour_that():
    saved(model_of(ISLAND))
    first = patched()
    before, after = first["before"], first["after"]
    assert (before["partitions"], after["partitions"], after["pinned"]) == (3, 2, ["C"])
    assert after["estimate"]["ms"] < before["estimate"]["ms"]
    (again,) = opcheck("scan", "out.onnx", "-t", "dla", "--json").json["targets"]
    assert (again["partitions"], again["estimate"]) == (2, after["estimate"])
    assert not api.patch("out.onnx", "dla", dry_run=True).is_changed
    assert patched("--skip", "pin-to-fallback")["after"]["partitions"] == 3


def test_a_heavy_piece_between_two_fallbacks_stays():
    assert not plan(ready(model_of(f"a = Sin(x) {conv('b', 'a')} y = Sin(b)")), DLA).steps


def test_no_result_has_more_partitions_than_half_of_a_cores():
    body = " ".join(
        f"{conv(f'c{i}', f't{i}', 'v' if i % 5 else 'w')} t{i + 1} = Sin(c{i})" for i in range(20)
    ).replace("Conv<pads=[1,1,1,1]>(t", 'Conv<auto_pad="SAME_UPPER">(t')
    proto = network("1,32,8,8", f"t0 = Identity(x) {body}", "t20", w=(32, 32, 1, 1), v=W)
    model = ready(proto)
    planned = plan(model, DLA, Choices(prefer_time=False))
    before, after = scan(model, DLA), scan(planned.model, DLA)
    assert (before.partitions, after.partitions) == (20, 8)
    assert before.findings[0].fix == "pin-to-fallback" and all(f.node for f in after.findings)
    assert {"C0", "C5", "C10", "C15"} < set(after.pinned)  # those with the least work
    assert after.estimate.ms <= before.estimate.ms
    quickest = scan(plan(model, DLA, Choices(prefer_time=True)).model, DLA)
    assert quickest.partitions <= 8 and quickest.estimate.ms <= after.estimate.ms


def test_jetpack_5_gets_the_plan_that_its_trtexec_builds():
    """It takes no pins, so none is chosen, and a slow repair stays a finding."""
    saved(model_of(f"{ISLAND.replace('y =', 'e =')} {SLOW_RESIZE.replace('(a,', '(e,')}"))
    command = ("patch", "model.onnx", "-t", "dla@jetpack5", "-o", "out.onnx", "--json")
    after = opcheck(*command).json["after"]
    assert (after["partitions"], after["pinned"]) == (3, [])
    assert "--prefer device" in next(f for f in after["findings"] if f["node"] == "Y")["why_no_fix"]
    after = opcheck(*command, "--pin", "C").json["after"]
    assert (after["partitions"], after["pinned"]) == (3, []) and "takes no pins" in str(after)
    assert scan(ready(onnx.load("out.onnx")), DLA).pinned == ("C",)


def test_pins_of_an_earlier_release_that_split_the_body_are_chosen_afresh():
    model = ready(model_of(f"{conv('a', 'x')} b = Sigmoid(a) {conv('y', 'b')}"))
    write_marks(model, Mark.PINNED, ["B"])
    assert scan(model, DLA).partitions == 2
    assert not scan(plan(model, DLA).model, DLA).pinned


def test_the_gpus_time_is_told_and_a_plan_that_frees_little_advises_trt():
    light = scan(ready(model_of(ISLAND)), DLA)
    assert light.estimate.fallback_ms < light.estimate.gpu_ms < light.estimate.ms
    assert "--target trt" in light.headline
    body = " ".join(f"{conv(f'c{i}', f't{i}')} t{i + 1} = HardSwish(c{i})" for i in range(8))
    heavy = scan(ready(network("1,32,32,32", f"t0 = Relu(x) {body}", "t8", w=W)), DLA)
    assert heavy.estimate.gpu_ms > heavy.estimate.fallback_only_ms  # until it is patched
    assert heavy.headline is None


def test_pins_are_listed_by_region_with_their_reasons():
    saved(model_of(f"{ISLAND.replace('y =', 'e =')} {SLOW_RESIZE.replace('(a,', '(e,')}"))
    words = opcheck("patch", "model.onnx", "-t", "dla", "--dry-run", "--report", "r.md").words
    assert "C: too small to pay" in words and "Fixes" not in words and "Dry run" in words
    assert words.index("Estimated GPU time") < words.index("Estimated latency")
    assert "C: too small to pay" in Path("r.md").read_text()
    regions = patched("--pin", "A")["after"]["pinned_regions"]
    assert {region["nodes"][0]: region["reason"] for region in regions} == {
        "A": "named with --pin",
        "C": "too small to pay for its copies",
        "Y": "a repair would cost more time than it frees",
    }


def test_a_patch_that_only_pins_leaves_no_constant_to_compute():
    """TensorRT's parser would make layers of them, which no count of partitions foresees."""
    constant = "one = Constant<value_float=1.0>() k = Add(one, one) y = Add(e, k)"
    saved(model_of(f"{ISLAND.replace('y =', 'e =')} {constant}"))
    assert patched()["after"]["pinned"]
    assert "K" not in [node.name for node in onnx.load("out.onnx").graph.node]


def test_pins_that_were_chosen_give_way_to_a_repair_and_the_users_do_not():
    saved(model_of(ISLAND.replace("Sin", "Erf")))
    assert patched("--pin", "a")["error"].startswith("--pin 'a' matches no node")
    assert patched("--pin", "Y")["after"]["pinned"] == ["C", "Y"]
    flags = "--allow-approximate", "--prefer", "device"
    again = patched(*flags, model="out.onnx", output="again.onnx")["after"]
    assert again["pinned"] == ["Y"] and not again["findings"]


def test_a_pinned_node_is_not_repaired():
    saved(model_of(f"{conv('a', 'x')} b = HardSwish(a) {conv('y', 'b')}"))
    result = patched("--pin", "hardswish")
    assert result["fixes"] == [] and result["output"]
    assert result["after"]["pinned"] == ["B"] and not result["after"]["findings"]
    assert "--pin" in patched("--pin", "B", "--standalone")["error"]


def test_names_patterns_and_damaged_marks():
    model = ready(model_of(ISLAND))
    found = match_nodes(model.graph, ["[AB], Softmax", "Y"], "--pin")
    assert [node.name for node in found] == ["A", "B", "C", "Y"]
    model.metadata_props[KEY] = '{"pinned": "A"}'
    with pytest.raises(InputError, match="damaged"):
        read_marks(model, Mark.PINNED)


def test_a_slow_repair_is_left_by_choice_unless_the_device_is_preferred():
    saved(model_of(SLOW_REPAIR))
    quick, whole = patched(), patched("--prefer", "Device", output="whole.onnx")
    assert not whole["after"]["findings"] and not whole["after"]["pinned"]
    assert not quick["after"]["findings"] and quick["after"]["pinned"] == ["Y"]
    assert [finding["fix"] for finding in quick["before"]["findings"]] == ["pin-to-fallback"]
    assert opcheck("scan", "out.onnx", "-t", "dla").code == 0
    was, least = whole["before"]["estimate"]["ms"], quick["after"]["estimate"]["ms"]
    assert least <= was < whole["after"]["estimate"]["ms"]
    (fix,) = (fix for fix in whole["fixes"] if fix["name"] == "resize-to-conv")
    assert fix["added_macs"] == whole["after"]["work"]["macs"] - whole["before"]["work"]["macs"]
    assert "--prefer device" in patched("--prefer", "speed")["error"]
    again = patched("--prefer", "device", model="out.onnx", output="again.onnx")["after"]
    assert again["estimate"]["ms"] == whole["after"]["estimate"]["ms"] and not again["pinned"]


def test_a_hint_quotes_the_time_that_its_command_prints_or_none():
    saved(model_of(SLOW_REPAIR))
    quick, whole = patched(), patched("--prefer", "device", output="whole.onnx")
    assert whole["other_preference_ms"] == pytest.approx(quick["after"]["estimate"]["ms"], rel=1e-3)
    assert quick["other_preference_ms"] is None  # no check has seen the repair that it left out
    command = ("patch", "model.onnx", "-t", "dla", "--dry-run")
    words = opcheck(*command).words
    assert "with the most on the device: add --prefer device" in words
    words = opcheck(*command, "--prefer", "device", "--report", "r.html", "--verbose").words
    assert "with more on the fallback (estimated" in words and "does more work" in words
    assert "Where the time goes" in Path("r.html").read_text()


@pytest.mark.parametrize("last", ["Round", "HardSwish"])
def test_int8_prices_the_layers_that_stay_in_float16_before_and_after(last):
    """Boxes beside scores cannot share a scale, and in FP16 their repair is too slow."""
    head = "k = Constant<value_float=300.0>() b = Mul(a, k) s = Sigmoid(a) j = Concat<axis=1>(b, s)"
    proto = network("1,2,512,512", f"{conv('a', 'x')} {head} y = {last}(j)", w=(2, 2, 3, 3))
    Path("in").mkdir()
    for seed in range(2):
        np.save(f"in/{seed}.npy", np.random.default_rng(seed).normal(size=(1, 2, 512, 512)))
    saved(proto)
    result = patched("--precision", "int8", "--inputs", "in")
    before, after = (result[side]["estimate"]["ms"] for side in ("before", "after"))
    assert before > scan(ready(proto), INT8).estimate.ms and after <= before
    assert "Y" in result["after"]["pinned"] and "A" not in result["after"]["pinned"]
    assert result["other_preference_ms"] is None


def test_a_second_patch_for_time_changes_nothing():
    saved(model_of(f"{ISLAND.replace('y =', 'e =')} y = Softmax<axis=1>(e)"))
    assert patched("--prefer", "time")["after"]["pinned"]
    assert not api.patch("out.onnx", "dla", prefer="time", dry_run=True).is_changed


def test_prefer_time_keeps_a_repair_that_pays():
    saved(model_of(f"{conv('a', 'x')} b = HardSwish(a) {conv('y', 'b')}"))
    result = patched("--prefer", "time")
    assert not result["after"]["findings"] and result["other_preference_ms"] is None


def test_a_tail_is_one_cause_and_its_cut_leaves_no_finding():
    tail = f"{ints('k', 3)} v, i = TopK(r, k) f = Cast<to=1>(i) s = Sin(v) y = Add(f, s)"
    saved(model_of(f"{conv('a', 'x')} r = Relu(a) {tail}"))
    words = opcheck("scan", "model.onnx", "-t", "dla").words
    assert words.count("fallback[") == 1 and "patch --outputs r" in words
    result = patched("--outputs", "r, a")
    assert result["verification"]["passed"] and not result["after"]["findings"]
    onnx.checker.check_model("out.onnx", full_check=True)
    assert [output.name for output in onnx.load("out.onnx").graph.output] == ["r", "a"]
    assert opcheck("verify", "model.onnx", "out.onnx").code == 0
    timed = opcheck("bench", "model.onnx", "out.onnx", "-t", "cpu", "--duration", "0.05", "--json")
    assert timed.json["outputs_match"]
    for name, why in (("R", "is a node"), ("x", "an input"), ("rr", "mean r?"), (",", "empty")):
        assert why in patched("--outputs", name)["error"]


def ending_in_a_plugin(after=""):
    proto = model_of(f"{conv('a', 'x')} b = HardSwish(a) {conv('c', 'b')} y = Identity(c)")
    plugin = onnx.helper.make_node("EfficientNMS_TRT", ["b", "c"], ["n"], "nms", max_output_boxes=9)
    proto.graph.node.insert(3, plugin)
    proto.graph.node[-1].CopyFrom(onnx.parser.parse_node(after or "y = Neg(n)"))
    return saved(proto)


def test_a_model_is_verified_up_to_the_plugin_that_ends_it():
    ending_in_a_plugin()
    result = patched()
    assert result["verification"]["passed"] and "EfficientNMS_TRT" in str(result["verification"])
    assert [each["tensor"] for each in result["verification"]["outputs"]] == ["b", "c"]
    ops = [node.op_type for node in onnx.load("out.onnx").graph.node]
    assert "HardSwish" not in ops and ops[-2:] == ["EfficientNMS_TRT", "Neg"]


def test_a_quantized_model_keeps_its_plugin():
    def quantized(to, source):
        return f"{to}q = QuantizeLinear({source}, s, z) {to} = DequantizeLinear({to}q, s, z)"

    constants = "s = Constant<value_float=0.05>() z = Constant<value=int8 {0}>()"
    body = f"{constants} {quantized('a', 'x')} {conv('b', 'a')} {quantized('c', 'b')}"
    proto = network("1,32,8,8", f"{body} {conv('d', 'c')} y = Add(d, v)", w=W, v=(1, 1))
    proto.graph.node[-1].op_type = "BatchedNMS_TRT"
    saved(proto)
    assert patched("--precision", "int8", "--allow-approximate")["verification"]["passed"]
    graph = onnx.load("out.onnx").graph
    assert [node.op_type for node in graph.node] == ["Conv", "Conv", "BatchedNMS_TRT"]
    assert [each.name for each in graph.output] == ["y"] and graph.node[-1].input[1] == "v"


def test_layers_after_a_plugin_are_not_passed_unseen():
    ending_in_a_plugin(conv("y", "n"))
    assert opcheck("patch", "model.onnx", "-t", "dla", "--json").code == 3
