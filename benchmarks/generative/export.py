"""Export a Hugging Face decoder at opset 23, with its cache as inputs and outputs.

python -m benchmarks.generative.export HuggingFaceTB/SmolLM2-135M-Instruct smollm2.onnx

It needs torch, transformers and onnxscript.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, DynamicCache


class Step(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        out = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
        )
        return out.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))


def main(name, output):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    size = config.hidden_size // config.num_attention_heads
    parts = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    ids = torch.ones(2, 3, dtype=torch.int64)
    past = [torch.rand(2, heads, 5, size) for _ in parts]
    tokens = {0: "batch", 1: "sequence"}
    torch.onnx.export(
        Step(model).eval(),
        (ids, torch.ones(2, 8, dtype=torch.int64), ids + 4, past),
        output,
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{part}" for part in parts],
        output_names=["logits"] + [f"present.{part}" for part in parts],
        dynamic_shapes=(
            tokens,
            {0: "batch", 1: "total"},
            tokens,
            [{0: "batch", 2: "past"}] * len(parts),
        ),
        opset_version=23,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("output")
    given = parser.parse_args()
    main(given.name, given.output)
