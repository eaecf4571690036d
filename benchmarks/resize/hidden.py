"""Export small networks that hide their size in constants, and others that only seem to.

    python -m benchmarks.resize.hidden FOLDER [NAME...]

It needs torch, onnxscript and onnxruntime. Each network is written by both of PyTorch's exporters,
as NAME-EXPORTER.onnx, and again with the same weights at another size, as NAME-EXPORTER@SIZES.onnx.
"""

import argparse
import math
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as fn

from benchmarks.resize.folding import fold

SQUARE, OBLONG = ((1, 3, 32, 32), (1, 3, 48, 64)), ((1, 3, 24, 40), (1, 3, 56, 32))
LARGE, TOKENS = ((1, 3, 64, 64), (1, 3, 96, 128)), ((1, 20, 16), (1, 28, 16))
SHORT, SOUND = ((1, 16, 16), (1, 12, 16)), ((1, 1, 400), (1, 1, 640))
AREA = 2, 3


class Network(nn.Module):
    """Layers for every case, of which each uses a few."""

    def __init__(self, compute):
        super().__init__()
        self.compute = compute
        self.same, self.mix = nn.Conv2d(3, 6, 3, 1, 1), nn.Conv2d(6, 6, 3, 1, 1)
        self.by2, self.by4 = nn.Conv2d(3, 6, 3, 2, 1), nn.Conv2d(3, 6, 4, 4)
        self.by8, self.valid = nn.Conv2d(3, 6, 8, 8), nn.Conv2d(6, 6, 3, 2)
        self.wave, self.causal = nn.Conv1d(1, 6, 8, 4), nn.Conv1d(6, 6, 3, dilation=4)
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))
        self.head, self.up = nn.Linear(6, 5), nn.ConvTranspose2d(6, 3, 4, 2, 1)
        self.gru = nn.GRU(16, 8, batch_first=True)
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.groups, self.norm = nn.GroupNorm(2, 6), nn.LayerNorm(16)
        self.gamma, self.table = nn.Parameter(torch.rand(1)), nn.Parameter(torch.randn(64, 16))

    def forward(self, x):
        return self.compute(self, x)


def height(x):
    return int(x.shape[-2])


def width(x):
    return int(x.shape[-1])


def area(x):
    return height(x) * width(x)


def cells(x):
    rows, columns = torch.meshgrid(torch.arange(height(x)), torch.arange(width(x)), indexing="ij")
    return torch.stack([columns, rows]).float()


def peak(y, k=1):
    at = y.flatten(2).topk(k).indices
    return torch.stack([at % width(y), at // width(y)], -1).float()


def peak_of_all_classes(y):
    at = y.flatten(1).topk(5).indices
    place = at % area(y)
    return torch.stack([at // area(y), place // width(y), place % width(y)], -1).float()


def simam(y):
    squares = (y - y.mean(AREA, keepdim=True)) ** 2
    variance = squares.sum(AREA, keepdim=True) / (area(y) - 1)
    return y * torch.sigmoid(squares / (4 * (variance + 1e-4)) + 0.5)


def gram(y):
    return y.flatten(2) @ y.flatten(2).transpose(1, 2)


def attend(m, x, scale=0.25, bias=0.0):
    return torch.softmax(m.q(x) @ m.k(x).transpose(1, 2) * scale + bias, -1) @ m.v(x)


def distances(x):
    return torch.arange(height(x))[:, None] - torch.arange(height(x))


def warp(y):
    sides = torch.tensor([width(y) - 1.0, height(y) - 1.0])
    grid = (cells(y) + y[:, :2]).permute(0, 2, 3, 1) * 2 / sides - 1
    return fn.grid_sample(y, grid, align_corners=True)


def same_padding(m, y):
    rows, columns = (1 + size % 2 for size in (height(y), width(y)))
    return m.valid(fn.pad(y, (columns // 2, 1, rows // 2, 1)))


def linear_attention(m, x):
    q, k = fn.elu(m.q(x)) + 1, fn.elu(m.k(x)) + 1
    return q @ (k.transpose(1, 2) @ m.v(x)) / (q @ k.sum(1)[..., None] + 1e-6)


def rotary(m, x):
    angles = torch.arange(height(x))[:, None] * 100 ** (-torch.arange(16) / 16)
    return m.q(x) * angles.cos() + m.k(x) * angles.sin()


def sine_positions(y):
    rows = torch.ones_like(y[:, :1]).cumsum(2)
    return y + (rows / (rows[:, :, -1:] + 1e-6) * 2 * math.pi).sin()


def decay(m, x):
    state = x[:, 0]
    for step in range(1, height(x)):
        state = 0.5 * state + x[:, step]
    return m.q(state)


def on(layer, sizes, **cases):
    """Cases that get the first layer's result, the network and the input."""
    return {
        name: (sizes, lambda m, x, case=case: case(getattr(m, layer)(x), m, x))
        for name, case in cases.items()
    }


ANCHORS = torch.tensor([10.0, 13, 16, 30, 33, 23]).view(1, 6, 1, 1)
MEAN = torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1)
HIDING = {
    **on(
        "by2",
        SQUARE,
        peak=lambda y, m, x: peak(y),
        peak_of_all_classes=lambda y, m, x: peak_of_all_classes(y),
        peak_as_share=lambda y, m, x: y.flatten(2).argmax(2) / area(y),
        simam=lambda y, m, x: simam(y),
        std=lambda y, m, x: y.std(AREA),
        gram=lambda y, m, x: gram(y) / (6 * area(y)),
        gram_by_root=lambda y, m, x: gram(y) / math.sqrt(area(y)),
        mean_by_hand=lambda y, m, x: m.head(y.sum(AREA) / area(y)),
        late_mean=lambda y, m, x: m.head(y.sum(AREA)) * (1 / area(y)),
        norm_by_root=lambda y, m, x: y.flatten(2).norm(dim=2) * area(y) ** -0.5,
        soft_maximum=lambda y, m, x: y.flatten(2).logsumexp(2) - math.log(area(y)),
        spatial_softmax=lambda y, m, x: y.flatten(2).softmax(2) * area(y),
        covered=lambda y, m, x: ((y > 0).float().sum(AREA) > 0.3 * area(y)).float(),
        best_quarter=lambda y, m, x: y.flatten(2).topk(area(y) // 4).values.mean(2),
        best_tenth=lambda y, m, x: y.flatten(2).topk(int(area(y) * 0.1)).values.mean(2),
        centre=lambda y, m, x: y[:, :, height(y) // 2, width(y) // 2],
        middle=lambda y, m, x: y[:, :, height(y) // 4 : 3 * height(y) // 4],
        margin=lambda y, m, x: y[..., width(y) // 8 : -(width(y) // 8)],
        half_turn=lambda y, m, x: y.roll(width(y) // 2, 3),
        four_rows=lambda y, m, x: y[:, :, :: height(y) // 4],
        adaptive_4=lambda y, m, x: fn.adaptive_avg_pool2d(y, 4),
        adaptive_8=lambda y, m, x: fn.adaptive_avg_pool2d(y, 8),
        adaptive_max=lambda y, m, x: fn.adaptive_max_pool2d(y, 4),
        strips=lambda y, m, x: y.reshape(1, 6, 4, height(y) // 4, width(y)).mean((3, 4)),
        fixed_output=lambda y, m, x: fn.interpolate(y, (64, 64), mode="bilinear"),
        scale_to_fixed=lambda y, m, x: fn.interpolate(y, scale_factor=(96 / height(y), 1.0)),
        spread=lambda y, m, x: y.mean(AREA, keepdim=True).expand(1, 6, height(y), width(y)) + 1,
        spread_by_resize=lambda y, m, x: fn.interpolate(y.amax(AREA, True), (height(x), width(x))),
        pad_to_fixed=lambda y, m, x: fn.pad(y, (0, 40 - width(y), 0, 40 - height(y))),
        pad_to_multiple=lambda y, m, x: fn.pad(y, (0, -width(y) % 7, 0, -height(y) % 7)),
        pad_by_share=lambda y, m, x: fn.pad(y, (width(y) // 4,) * 2),
        flat_places=lambda y, m, x: y + torch.arange(area(y)).view(height(y), width(y)),
        even_share=lambda y, m, x: y + torch.full((height(y), width(y)), 1 / width(y)),
        coordinates=lambda y, m, x: y + torch.linspace(-1, 1, width(y)),
        warp=lambda y, m, x: warp(y),
        sine_positions=lambda y, m, x: sine_positions(y),
    ),
    **on(
        "by4",
        OBLONG,
        oblong_peaks=lambda y, m, x: peak(y, 3) * 4,
        by_grid=lambda y, m, x: (y[:, :1].sigmoid() + cells(y)[:1]) / width(y),
        to_pixels=lambda y, m, x: y.mean(AREA).sigmoid() * width(x),
        to_cells=lambda y, m, x: y.sigmoid() * height(y),
        boxes=lambda y, m, x: y.mean(AREA)[:, :4] * torch.tensor([width(x), height(x)] * 2),
        clipped=lambda y, m, x: (y * 100).clamp(0, width(x) - 1),
        diagonal=lambda y, m, x: y * math.hypot(height(x), width(x)),
        aspect=lambda y, m, x: y * (width(x) / height(x)),
        perimeter=lambda y, m, x: y / (height(y) + width(y)),
        tenth=lambda y, m, x: y.tanh() * (0.1 * height(x)),
        odd_power=lambda y, m, x: y * area(y) ** 0.3,
        anchor_shares=lambda y, m, x: y.exp() * (ANCHORS / width(x)),
        mirrored=lambda y, m, x: width(y) - 1 - y.argmax(3).float(),
        size_as_feature=lambda y, m, x: torch.cat([y.mean(AREA), torch.tensor([[width(x)]])], 1),
        bins=lambda y, m, x: y.mean(AREA).softmax(1) @ torch.linspace(0, width(x), 6)[:, None],
        centred=lambda y, m, x: y[:, :2] + cells(y) - width(y) / 2,
        flow=lambda y, m, x: y.tanh() * (2 / (width(y) - 1)),
    ),
    **on(
        "by8",
        LARGE,
        grid_like_stride=lambda y, m, x: (y[:, :1].sigmoid() + cells(y)[:1]) / width(y),
        cells_like_stride=lambda y, m, x: y.sigmoid() * width(y),
        small_mean=lambda y, m, x: y.sum(3) / width(y),
    ),
    **on("same", (SQUARE[0], (1, 3, 33, 47)), same_padding=lambda y, m, x: same_padding(m, y)),
    **on(
        "norm",
        TOKENS,
        log_length=lambda y, m, x: attend(m, y, 0.25 * math.log(height(y))),
        root_length=lambda y, m, x: attend(m, y, height(y) ** -0.5),
        relu_attention=lambda y, m, x: (m.q(y) @ m.k(y).transpose(1, 2)).relu() / height(y) @ y,
        window=lambda y, m, x: attend(m, y, bias=(distances(y).abs() > height(y) // 4) * -9.0),
        running_mean=lambda y, m, x: y.cumsum(1) / height(y),
        variance=lambda y, m, x: y.var(1),
        progress=lambda y, m, x: y + (torch.arange(height(y)) / height(y))[:, None],
        countdown=lambda y, m, x: y * torch.arange(height(y), 0, -1)[:, None],
        second_half=lambda y, m, x: y[:, height(y) // 2 :].mean(1),
        shifted_triangle=lambda y, m, x: (y @ y.transpose(1, 2)).tril(height(y) // 4),
        length_penalty=lambda y, m, x: y.amax(1) / ((5 + height(y)) / 6) ** 0.6,
        smoothing=lambda y, m, x: y.softmax(1) * 0.9 + 0.1 / height(y),
    ),
    **on("norm", ((1, 7, 16), (1, 10, 16)), unrolled=lambda y, m, x: decay(m, y)),
    **on(
        "wave",
        SOUND,
        energy=lambda y, m, x: ((y**2).sum(2) / width(y)).sqrt(),
        seconds=lambda y, m, x: y.amax(2) * (width(x) / 16000),
        statistics=lambda y, m, x: torch.cat([y.mean(2), y.std(2)], 1),
        hann=lambda y, m, x: y * torch.hann_window(width(y)),
    ),
}
INNOCENT = {
    **on(
        "by2",
        SQUARE,
        classifier=lambda y, m, x: m.head(y.relu().mean(AREA)).softmax(1),
        sum_pooling=lambda y, m, x: m.head(y.sum(AREA)),
        gelu=lambda y, m, x: fn.gelu(y) + fn.gelu(y, approximate="tanh"),
        quick_gelu=lambda y, m, x: y * torch.sigmoid(1.702 * y),
        residual=lambda y, m, x: y + 0.2 * m.mix(fn.leaky_relu(y, 0.1)),
        learned_gain=lambda y, m, x: y + m.gamma * m.mix(y),
        normalized_input=lambda y, m, x: m.same((x / 255 - MEAN) / 0.226),
        picture=lambda y, m, x: (m.up(y).tanh() * 127.5 + 127.5).clamp(0, 255),
        group_norm=lambda y, m, x: m.groups(y),
        instance_norm=lambda y, m, x: fn.instance_norm(y),
        unit_length=lambda y, m, x: fn.normalize(y.flatten(2), dim=2),
        gem=lambda y, m, x: y.clamp(min=1e-6).pow(3).mean(AREA).pow(1 / 3),
        gate=lambda y, m, x: y * fn.adaptive_avg_pool2d(y, 1).sigmoid(),
        whole_pool=lambda y, m, x: fn.avg_pool2d(y, (height(y), width(y))),
        strip_pool=lambda y, m, x: y * fn.adaptive_avg_pool2d(y, (None, 1)),
        pools=lambda y, m, x: fn.avg_pool2d(fn.max_pool2d(y, 2), 2),
        wide_pool=lambda y, m, x: y + fn.max_pool2d(y, 9, 1, 4),
        back_to_input=lambda y, m, x: fn.interpolate(y, (height(x), width(x)), mode="bilinear"),
        doubled=lambda y, m, x: fn.interpolate(y, scale_factor=2.0),
        image_pooling=lambda y, m, x: torch.cat([y, y.mean(AREA, True).expand_as(y)], 1),
        shuffles=lambda y, m, x: fn.pixel_shuffle(fn.pixel_unshuffle(y, 2) * 2, 2),
        focus=lambda y, m, x: torch.cat([y[..., ::2, ::2], y[..., 1::2, 1::2]], 1),
        gradient=lambda y, m, x: fn.pad(y[..., 1:] - y[..., :-1], (0, 1)) + y,
        reflected=lambda y, m, x: m.mix(fn.pad(y, (1, 1, 1, 1), mode="reflect")),
        flipped=lambda y, m, x: (y + y.flip(3)) / 2,
        best_ten=lambda y, m, x: y.flatten(2).topk(10).values,
        mask=lambda y, m, x: (y.sigmoid() > 0.45).float() * y,
        classes=lambda y, m, x: y.argmax(1).float() * 50,
        soft_peak=lambda y, m, x: y.flatten(2).softmax(2) @ cells(y).flatten(1).T,
        even_same_padding=lambda y, m, x: same_padding(m, y),
        non_local=lambda y, m, x: (
            y.flatten(2) @ (y.flatten(2).transpose(1, 2) @ y.flatten(2) / 6**0.5).softmax(1)
        ),
    ),
    **on(
        "by4",
        OBLONG,
        hard_swish=lambda y, m, x: y * fn.relu6(y + 3) / 6,
        hard_sigmoid=lambda y, m, x: y * ((y.mean(AREA, True) + 3).clamp(0, 6) / 6),
        relu6=lambda y, m, x: fn.relu6(y * 20 - 1.5),
        distances=lambda y, m, x: y.exp() * 4,
    ),
    **on(
        "by8",
        LARGE,
        stride=lambda y, m, x: (y[:, :2].sigmoid() * 2 - 0.5 + cells(y)) * 8,
        anchors=lambda y, m, x: (y.sigmoid() * 2) ** 2 * ANCHORS,
        pixel_centres=lambda y, m, x: y[:, :2].exp() * 8 + (cells(y) * 8 + 4),
    ),
    **on(
        "norm",
        TOKENS,
        causal=lambda y, m, x: attend(m, y, bias=(distances(y) < 0) * -1e4),
        multihead=lambda y, m, x: m.attention(y, y, y, need_weights=False)[0],
        linear_attention=lambda y, m, x: linear_attention(m, y),
        first_and_last=lambda y, m, x: y[:, 0] + y[:, -1] + y[:, height(y) - 1],
        recurrent=lambda y, m, x: m.gru(y)[0],
        learned_positions=lambda y, m, x: y + m.table[: height(y)],
        rotary=lambda y, m, x: rotary(m, y),
        token_shift=lambda y, m, x: y + fn.pad(y, (0, 0, 1, 0))[:, :-1],
        capped=lambda y, m, x: 30 * torch.tanh(m.q(y) / 30) / 0.07,
    ),
    **on(
        "norm",
        SHORT,
        head_like_length=lambda y, m, x: attend(m, y),
        fused_attention=lambda y, m, x: fn.scaled_dot_product_attention(*[y[:, None]] * 3),
        root_mean_square=lambda y, m, x: y * torch.rsqrt((y**2).sum(2, True) / 16 + 1e-6),
    ),
    **on(
        "wave",
        SOUND,
        causal_convolution=lambda y, m, x: m.causal(fn.pad(y, (8, 0))),
        decibels=lambda y, m, x: 10 * torch.log10((y**2).clamp(min=1e-10)),
    ),
}


def main(folder, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    cases = HIDING | INNOCENT
    for name in names or cases:
        torch.manual_seed(0)
        sizes, compute = cases[name]
        network = Network(compute).eval()
        for size, suffix in zip(sizes, ("", "@" + "x".join(map(str, sizes[1]))), strict=True):
            for exporter in ("traced", "folded", "dynamo"):
                path = f"{folder}/{name}-{exporter}{suffix}.onnx"
                flags = {"dynamo": exporter == "dynamo", "external_data": False, "verbose": False}
                try:
                    torch.onnx.export(
                        network, (torch.rand(size),), path, input_names=["x"], **flags
                    )
                except torch.onnx.OnnxExporterError as error:
                    print(f"{path}: {str(error).splitlines()[0]}")
                    continue
                if exporter == "folded":
                    fold(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("names", nargs="*")
    given = parser.parse_args()
    main(given.folder, *given.names)
