"""Export the zoo and the networks with published times, with random weights.

    python -m benchmarks.latency.export FOLDER [NAME...]

It needs torch, torchvision, timm, ultralytics, segmentation-models-pytorch, onnxscript and
onnxslim, and downloads nothing. The files serve to count work and time, not to judge accuracy.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

# By name: the library, its name for the network, and the input's shape or side.
ZOO = {
    "mobilenet_v2": ("torchvision", "mobilenet_v2", 224),
    "mobilenet_v3": ("dynamo", "mobilenet_v3_small", 224),
    "efficientnet_b0": ("torchvision", "efficientnet_b0", 224),
    "shufflenet_v2": ("torchvision", "shufflenet_v2_x1_0", 224),
    "squeezenet": ("torchvision", "squeezenet1_1", 224),
    "convnext_atto": ("timm", "convnext_atto", 224),
    "ghostnet": ("timm", "ghostnet_100", 224),
    "mobilevit": ("timm", "mobilevit_xxs", 256),
    "deit_tiny": ("timm", "deit_tiny_patch16_224", 224),
    "yolo11n": ("ultralytics", "yolo11n", 320),
    "yolov8n_seg": ("ultralytics", "yolov8n-seg", 320),
    "yolov10n": ("ultralytics", "yolov10n", 320),
    "unet": ("smp", "unet", 256),
    "deeplabv3plus": ("smp", "deeplabv3plus", 256),
    "fpn": ("smp", "fpn", 256),
    "lraspp": ("torchvision", "lraspp_mobilenet_v3_large", 256),
}
TIMED = {
    "resnet50_b1": ("torchvision", "resnet50", 224),
    "resnet50_b2": ("torchvision", "resnet50", (2, 3, 224, 224)),
    "resnet34_backbone": ("backbone", "resnet34", (1, 3, 768, 1280)),
    "yolo11n_640": ("ultralytics", "yolo11n", 640),
    "yolov5s_672": ("anchor heads", "yolov5s", 672),
    "yolov5su_672": ("raw heads", "yolov5s", 672),
    "yolov8s_672": ("raw heads", "yolov8s", 672),
}


def network(library, name):
    import torch
    import torchvision

    if library == "timm":
        import timm

        return timm.create_model(name, exportable=True)
    if library == "smp":
        import segmentation_models_pytorch as smp

        return smp.create_model(name, "mobilenet_v2", encoder_weights=None, classes=8)
    if library.endswith("heads"):
        return without_decoding(name, anchors=library == "anchor heads")
    offline = {"weights_backbone": None} if name.startswith("lraspp") else {}
    whole = torchvision.models.get_model(name, **offline)
    return torch.nn.Sequential(*list(whole.children())[:-2]) if library == "backbone" else whole


def without_decoding(name, anchors):
    """A YOLO that ends in its last convolutions, as standalone DLA builds do."""
    import torch
    from ultralytics import YOLO

    model = YOLO(f"{name}.yaml").model.fuse()
    head = model.model[-1]
    if anchors:
        widths = [branch[0].conv.in_channels for branch in head.cv2]
        head.m = torch.nn.ModuleList(torch.nn.Conv2d(width, 255, 1) for width in widths)
        head.forward = lambda maps: [conv(x) for conv, x in zip(head.m, maps, strict=True)]
    else:
        head.forward = lambda maps: [
            torch.cat([boxes(x), scores(x)], 1)
            for boxes, scores, x in zip(head.cv2, head.cv3, maps, strict=True)
        ]
    for block in model.modules():
        block.forward = getattr(block, "forward_split", block.forward)
    return model


def export(library, name, shape, path):
    import torch

    torch.manual_seed(0)
    if library == "ultralytics":
        from ultralytics import YOLO

        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            shutil.move(YOLO(f"{name}.yaml").export(format="onnx", imgsz=shape, opset=17), path)
            os.chdir(path.parent)
        return
    image = torch.zeros((1, 3, shape, shape) if isinstance(shape, int) else shape)
    model = network(library, name).eval()
    for parameter in model.parameters():  # the exporter merges equal ones, and drops zeros
        parameter.data += torch.rand_like(parameter) / 1000
    how = {"external_data": False} if library == "dynamo" else {"opset_version": 17}
    torch.onnx.export(
        model, (image,), path, input_names=["images"], dynamo=library == "dynamo", **how
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
    into, known = given.folder.resolve(), ZOO | TIMED
    into.mkdir(parents=True, exist_ok=True)
    for each in given.names or known:
        export(*known[each], into / f"{each}.onnx")
