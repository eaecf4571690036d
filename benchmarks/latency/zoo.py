"""Plan networks for the DLA, and hold the default plan to its goals.

    python -m benchmarks.latency.zoo MODEL[:SHAPE,...]... [--verify]

`benchmarks.latency.export` writes most of the networks. Every figure is predicted, and INT8 is
taken with no layer in FP16. A cell has the GPU's milliseconds, the latency, and in brackets the
partitions. `--verify` also patches and checks each network on the CPU. Exits with 1 if a goal is
missed.
"""

import argparse
import sys
from pathlib import Path

import opcheck
from opcheck.core.graph.work import CONVOLUTIONS, total_macs
from opcheck.core.plan.choices import Choices
from opcheck.core.plan.planner import Planner
from opcheck.core.plan.preview import open_model
from opcheck.core.rewrite.editor import copy_model
from opcheck.core.rewrite.provenance import forget_steps
from opcheck.core.target.protocol import Place
from opcheck.core.target.times import fallback_only_ms
from opcheck.targets.registry import resolve

DETECTORS = ("yolo", "ssd", "detr", "ocr_det", "rcnn", "centerface", "picodet")
# A YOLO's decoding has one convolution of 16 weights, which goes where the decoding goes.
ALL_CONVOLUTIONS = 0.999
HEADINGS = ("Network", "", "GPU alone", "Before", "Default", "`--prefer device`", "Convolutions")


def convolutions_on_device(placement):
    """As a share of their multiply-adds. None if there are none."""
    nodes = [node for node in placement.places if node.op_type in CONVOLUTIONS]
    there = total_macs(node for node in nodes if placement.places[node] is Place.DEVICE)
    return there / total_macs(nodes) if total_macs(nodes) else None


def examine(model, precision, is_detector):
    """A row's cells, and the goals that were missed."""
    target = resolve("dla", {"precision": precision})
    planner = Planner(model, target, Choices())
    plans = planner.as_given, planner.plan(True), planner.plan(False)
    was, now, device = costs = list(map(planner.cost, plans))
    share = convolutions_on_device(plans[1].placement)
    forget_steps(saved := copy_model(plans[1].model))
    again = Planner(saved, target, Choices()).plan(True)
    misses = {
        "more partitions": not was.fails and now.partitions > max(was.partitions, 1),
        "more GPU time": not was.fails and now.load_ms > was.load_ms + 1e-6,
        "slower": not was.fails and now.ms > max(was.ms * 1.05, was.ms + 0.5),
        "over 8 partitions": max(now.partitions, device.partitions) > 8,
        "two partitions more than --prefer device": now.partitions > device.partitions + 1,
        "convolutions on the GPU": is_detector and (share or 0) < ALL_CONVOLUTIONS,
        "a second plan differs": bool(again.steps),
    }
    cells = [
        f"{fallback_only_ms(plans[0].placement, target.traits.clock):.1f}",
        *("fails" if c.fails else f"{c.load_ms:.2f}, {c.ms:.1f} ({c.partitions})" for c in costs),
        "" if share is None else f"{share:.1%}",
    ]
    return cells, [goal for goal, is_missed in misses.items() if is_missed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--verify", action="store_true")
    arguments, missed = parser.parse_args(), []
    print("|", " | ".join(HEADINGS), "|\n|---|---" + "|--:" * (len(HEADINGS) - 2) + "|")
    for given in arguments.models:
        name, _, sizes = given.partition(":")
        path, shapes = Path(name), sizes.split(",") if sizes else []
        title, model = " ".join([path.stem, *shapes[:1]]), open_model(path, shapes)
        for precision in ("fp16", "int8"):
            cells, misses = examine(model, precision, any(d in path.stem for d in DETECTORS))
            print("|", " | ".join([title, precision.upper(), *cells]), "|", flush=True)
            missed += [f"{title} in {precision}: {miss}" for miss in misses]
        if arguments.verify and opcheck.patch(path, "dla", shapes=shapes, dry_run=True).refused:
            missed.append(f"{title}: the patch was refused")
    print(*missed, sep="\n")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
