"""How good and how fast each of some models is. The first of them is the float model."""

import csv
import json
import time

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from opcheck.core.io.settings_files import find_beside

NEW_TOKENS, WINDOW, WINDOWS = 64, 128, 16
WHISPER_PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")


class Model:
    """On one thread. It keeps the CPU time of each run."""

    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.inputs = {value.name: value.shape for value in self.session.get_inputs()}
        self.times = []

    def __call__(self, **feeds):
        start = time.thread_time()
        outputs = self.session.run(None, {name: feeds[name] for name in self.inputs})
        self.times.append(1000 * (time.thread_time() - start))
        return dict(zip((v.name for v in self.session.get_outputs()), outputs, strict=True))

    @property
    def ms(self):
        return f"{np.median(self.times):.2f} ms"

    def empty_cache(self):
        pasts = {name: shape for name, shape in self.inputs.items() if name.startswith("past")}
        sizes = {n: (1, s[1], 0, s[3] if isinstance(s[3], int) else 64) for n, s in pasts.items()}
        return {name: np.zeros(shape, np.float32) for name, shape in sizes.items()}

    def step(self, tokens, new, cache, **feeds):
        """The scores for each new token. The cache is brought up to date."""
        outputs = self(
            input_ids=np.array([tokens[-new:]]),
            attention_mask=np.ones((1, len(tokens)), np.int64),
            position_ids=np.arange(len(tokens))[None, -new:],
            use_cache_branch=np.array([new < len(tokens)]),
            **cache,
            **feeds,
        )
        for name in (name for name in cache if new == len(tokens) or ".encoder." not in name):
            cache[name] = outputs[name.replace("past_key_values", "present")]
        return outputs["logits"][0]

    def generate(self, prompt, end=None, banned=(), **feeds):
        tokens, new, cache = list(prompt), len(prompt), self.empty_cache()
        while tokens[-1] != end and len(tokens) < len(prompt) + NEW_TOKENS:
            scores, new = self.step(tokens, new, cache, **feeds)[-1], 1
            scores[list(banned)] = -np.inf
            tokens.append(int(scores.argmax()))
        return tokens


def _tokenizer(model):
    tokenizer = Tokenizer.from_file(str(find_beside(model, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _encoded(paths, texts):
    """Each model with its first output for each text. They take turns, to meet the same load."""
    tokenizer, models = _tokenizer(paths[0]), list(map(Model, paths))
    found = {model: [] for model in models}
    for text in texts:
        ids = np.array([tokenizer.encode(text).ids])
        for model in models:
            outputs = model(input_ids=ids, attention_mask=ids * 0 + 1, token_type_ids=ids * 0)
            found[model].append(next(iter(outputs.values()))[0])
    return found.items()


def classes(paths, labelled):
    texts, labels = zip(
        *(line.split("\t") for line in labelled.read_text().splitlines()), strict=True
    )
    for model, scores in _encoded(paths, texts):
        right = np.argmax(scores, 1) == np.array(labels, int)
        yield f"{model.ms} | {100 * right.mean():.2f}% right"


def similarity(paths, pairs):
    """Spearman's correlation of people's scores with the cosines of the mean embeddings."""
    first, second, scores = zip(*csv.reader(pairs.read_text().splitlines()), strict=True)
    for model, tokens in _encoded(paths, first + second):
        means = np.array([each.mean(0) for each in tokens])
        cosines = np.prod(np.split(means / np.linalg.norm(means, axis=1)[:, None], 2), 0).sum(1)
        agreement = np.corrcoef(_ranks(cosines), _ranks(np.array(scores, float)))[0, 1]
        yield f"{model.ms} | Spearman {100 * agreement:.2f}"


def _ranks(values):
    ordered = np.sort(values)
    return ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")


def speech(paths, clips):
    import soundfile
    from transformers import AutoFeatureExtractor

    settings = find_beside(paths[0], "generation_config.json")
    banned = json.loads(settings.read_text())["suppress_tokens"]
    extractor, tokenizer = (
        AutoFeatureExtractor.from_pretrained(settings.parent),
        _tokenizer(paths[0]),
    )
    *prompt, end = map(tokenizer.token_to_id, (*WHISPER_PROMPT, "<|endoftext|>"))
    encoder = Model(paths[0].with_name("encoder_model.onnx"))
    texts = {Model(path): [] for path in paths}
    for clip in sorted(clips.glob("*.wav")):
        wave, rate = soundfile.read(clip)
        states = encoder(**extractor(wave, sampling_rate=rate, return_tensors="np"))
        for model, own in texts.items():
            own.append(
                model.generate(
                    prompt, end, banned, encoder_hidden_states=states["last_hidden_state"]
                )
            )
    wanted = next(iter(texts.values()))
    for model, own in texts.items():
        same = sum(a == b for a, b in zip(wanted, own, strict=True))
        yield f"{model.ms} for a token | {same} of {len(own)} transcripts the same"


def int4(paths, text):
    """The KL divergence from the float model, over every token of some stretches of a text."""
    tokens, models = _tokenizer(paths[0]).encode(text.read_text()).ids, list(map(Model, paths))
    divergences = {model: [] for model in models}
    for start in np.linspace(0, len(tokens) - WINDOW, WINDOWS, dtype=int):
        window = tokens[start : start + WINDOW]
        scores = (model.step(window, WINDOW, model.empty_cache()) for model in models)
        logs = [each - np.logaddexp.reduce(each, 1, np.float64, keepdims=True) for each in scores]
        for model, own in zip(models, logs, strict=True):
            divergences[model].append((np.exp(logs[0]) * (logs[0] - own)).sum(1).mean())
    for model in models:
        model.times.clear()
        model.generate(tokens[:8])
        yield f"{model.ms} for a token | KL {np.mean(divergences[model]):.4f}"
