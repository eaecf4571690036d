"""Tiny models with the files that Hugging Face keeps beside them."""

import json

import numpy as np
import onnx
import tokenizers

from tests.support.models import parse

WORDS = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{n}" for n in range(28))]


def write_json(path, **settings):
    path.write_text(json.dumps(settings))


def write_tokenizer(folder, **settings):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", pad_token="<pad>", **settings)


def write_prompts(path, count=12):
    random = np.random.default_rng(1)
    path.write_text("\n".join(" ".join(random.choice(WORDS[4:], 5)) for _ in range(count)))
    return path


def _save(path, text, **weights):
    model = parse(text)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(data.astype(np.float32), name)
        for name, data in weights.items()
    )
    onnx.save(model, path)


_ENCODER = """(int64[batch,words] input_ids) => (float[batch,words,32] last_hidden_state) {
    x = Gather(source, input_ids)  y = MatMul(x, mix)  last_hidden_state = HardSwish(y)
}"""
_DECODER = """(int64[batch,new] input_ids, float[batch,words,32] encoder_hidden_states) => (
    float[batch,new,32] logits, float[batch,new,32] present_self, float[batch,1,32] present_cross
) <int64 one = {1}> {
    present_self = Gather(target, input_ids)  sums = CumSum(present_self, one)
    present_cross = ReduceMean<axes = [1]>(encoder_hidden_states)
    seen = Sin(sums)  both = Add(seen, present_cross)  logits = MatMul(both, head)
}"""
_WITH_PAST = """(int64[batch,1] input_ids, float[batch,past,32] past_self,
    float[batch,1,32] past_cross) => (float[batch,1,32] logits, float[batch,total,32] present_self)
    <int64[1] one = {1}> {
    new = Gather(target, input_ids)  present_self = Concat<axis = 1>(past_self, new)
    sums = ReduceSum(present_self, one)
    seen = Sin(sums)  both = Add(seen, past_cross)  logits = MatMul(both, head)
}"""


def write_translator(folder):
    """An encoder, and decoders without and with a cache, as optimum splits them."""
    source, target, mix, head = np.random.default_rng(0).normal(0, 1, (4, 32, 32))
    (parts := folder / "onnx").mkdir(parents=True)
    write_tokenizer(folder)
    write_json(folder / "config.json", decoder_start_token_id=0, eos_token_id=2, n_positions=9)
    _save(parts / "encoder_model.onnx", _ENCODER, source=np.tile(source, (4, 1)), mix=mix / 4)
    _save(parts / "decoder_model.onnx", _DECODER, target=target, head=head)
    _save(parts / "decoder_with_past_model.onnx", _WITH_PAST, target=target, head=head)
    return folder
