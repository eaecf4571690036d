"""Export networks with random weights at one size, and again with the same weights at another.

    python -m benchmarks.resize.export FOLDER [NAME...]

It needs torch, torchvision, timm, ultralytics, segmentation-models-pytorch and onnxruntime.
It writes NAME.onnx, and NAME@1x3xHxW.onnx, which `python -m benchmarks.resize` takes as the truth.
"""

import argparse
import os
from functools import partial
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")

import segmentation_models_pytorch as smp
import timm
import torch
from torchvision.models import get_model
from ultralytics import YOLO

from benchmarks.resize.folding import fold

SIZES = (1, 3, 256, 256), (1, 3, 192, 320)


def yolo(name):
    network = YOLO(f"{name}.yaml").model
    network.model[-1].export, network.model[-1].format = True, "onnx"
    return network


def segmenter(decoder):
    return smp.create_model(decoder, "mobilenet_v2", encoder_weights=None, classes=8)


_TORCHVISION = "mobilenet_v2 mobilenet_v3_small efficientnet_b0 shufflenet_v2_x1_0 squeezenet1_1"
_TIMM = "convnext_atto ghostnet_100 mobilevit_xxs"
_YOLO = "yolo11n yolov8n-seg yolov10n"
_DECODERS = "unet deeplabv3plus fpn"
NETWORKS = {
    **{name: partial(get_model, name) for name in _TORCHVISION.split()},
    **{name: partial(timm.create_model, name, exportable=True) for name in _TIMM.split()},
    **{name: partial(yolo, name) for name in _YOLO.split()},
    **{name: partial(segmenter, name) for name in _DECODERS.split()},
    "lraspp": partial(get_model, "lraspp_mobilenet_v3_large", weights_backbone=None),
}


def with_live_statistics(network):
    """With a new network's own statistics, the signal dies out and every output looks right."""
    network.eval()
    norms = [m for m in network.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum, norm.training = 1.0, True
    with torch.no_grad():
        network(torch.rand(3, *SIZES[0][1:]))
    for norm in norms:
        norm.running_var.clamp_(min=0.05)
    return network.eval()


def main(folder, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names or NETWORKS:
        torch.manual_seed(0)
        network = with_live_statistics(NETWORKS[name]())
        for size, suffix in zip(SIZES, ("", "@" + "x".join(map(str, SIZES[1]))), strict=True):
            path, example = f"{folder}/{name}{suffix}.onnx", torch.rand(size)
            with torch.no_grad():
                network(example)  # a detector makes its anchors for the size that it last saw
            torch.onnx.export(
                network, (example,), path, input_names=["images"], opset_version=17, dynamo=False
            )
            fold(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    main(given.folder, *given.names)
