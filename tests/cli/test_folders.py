"""A folder as one model, and decoders on their real generations."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from opcheck import Samples
from opcheck.core.generate import rehearsal
from opcheck.core.generate.rehearsal import rehearse
from opcheck.core.generate.settings import compare_settings
from opcheck.core.io.folder import ModelFolder, paired_parts
from opcheck.core.progress import silent
from tests.support.cli import CLEAN, opcheck
from tests.support.decoders import write_standard
from tests.support.hub import write_json, write_prompts, write_tokenizer, write_translator
from tests.support.models import run_ort, write_model

HALVE = "-t", "cpu", "--convert", "float16", "--inputs", "prompts.txt"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_prompts(Path("prompts.txt"), 6)
    return write_translator(Path("model"))


def files_in(folder):
    return sorted(str(p.relative_to(folder)) for p in Path(folder).rglob("*") if p.is_file())


def rehearsed(folder):
    return rehearse(ModelFolder.at(folder), Samples("prompts.txt"), (), silent)


def test_a_folder_is_patched_whole_and_a_users_file_in_it_is_kept(folder):
    encoder = folder / "onnx" / "encoder_model.onnx"
    onnx.save(onnx.load(encoder), encoder, save_as_external_data=True, location="encoder_data")
    expected = files_in(folder)
    shutil.copy(folder / "onnx/decoder_model.onnx", folder / "onnx/decoder_model_quantized.onnx")
    patched = opcheck("patch", "model/", *HALVE, "--json")
    assert patched.code == 0 and patched.json["output"] == "model.cpu"
    assert files_in("model.cpu") == expected and ".opcheck-" not in patched.out
    assert "and not decoder_model_quantized.onnx" in patched.json["notes"][0]
    assert patched.json["generations"][0]["texts"] == 6
    assert patched.json["after"]["nodes"] == sum(p["after"]["nodes"] for p in patched.json["parts"])

    Path("model.cpu/config.json").write_text("mine")
    for named in ((), ("-o", "model.cpu")):
        refused = opcheck("patch", "model", *HALVE, *named)
        assert refused.code == 2 and "model.cpu/config.json exists" in refused.err
    refused = opcheck("patch", "model", *HALVE, "-o", str(shutil.copytree(folder, "other")))
    assert refused.code == 2 and "_model.onnx exists" in refused.err
    assert opcheck("patch", "model", *HALVE, "-o", ".").code == 2
    assert Path("model.cpu/config.json").read_text() == "mine"


def test_each_step_gets_the_cache_that_the_steps_before_it_made(folder):
    with rehearsed(folder) as found:
        first, later = (found.samples_for(part) for part in found.chains[0].decoders)
        assert len({sample.origin for sample in later.each}) == 6 < len(later.each)
        step, whole = dict(np.load(later.files[0])), dict(np.load(first.files[0]))
        logits = run_ort(folder / "onnx/decoder_with_past_model.onnx", step)[0]
        at_once = run_ort(folder / "onnx/decoder_model.onnx", whole)[0][0]
    np.testing.assert_allclose(logits[0, 0], at_once[step["past_self"].shape[1]], atol=1e-4)
    np.testing.assert_array_equal(at_once[:-1].argmax(1), whole["input_ids"][0, 1:])


def test_an_encoder_that_misleads_the_decoder_changes_the_texts(folder):
    encoder = onnx.load(path := folder / "onnx/encoder_model.onnx")
    encoder.graph.node[-1].op_type = "Neg"
    onnx.save(encoder, "wrong.onnx")
    with rehearsed(folder) as found:
        (same,), (other,) = (found.judge({path: file}, 5) for file in (path, Path("wrong.onnx")))
    assert same.verification.passed and same.generation.same_texts == 6
    assert other.verification.passed is False and other.generation.same_texts < 2
    assert other.generation.example.original != other.generation.example.other


def test_a_lone_decoder_whose_texts_are_over_the_limit_is_not_written(folder, monkeypatch):
    (chat := Path("chat")).mkdir()
    write_standard(chat / "model.onnx")
    write_tokenizer(chat, chat_template="w9 {{ messages[0].content }}")
    write_json(chat / "config.json", max_position_embeddings=12)
    judge = rehearsal.judge_tokens

    def with_scores_reversed(chain, original, followed, *rest):
        assert {len(each.tokens) for each in original.values()} == {6}  # after 1 + 5 of the chat
        return judge(
            chain, original, {i: replace(w, scores=-w.scores) for i, w in followed.items()}, *rest
        )

    monkeypatch.setattr(rehearsal, "judge_tokens", with_scores_reversed)
    refused = opcheck("patch", "chat/model.onnx", *HALVE)
    assert refused.code == 3 and "0 of 6 generated texts stayed the same" in refused.words
    assert not Path("chat/model.cpu.onnx").exists()


def test_scan_names_each_part_and_bench_times_the_tokens(folder):
    scanned = opcheck("scan", "model", "-t", "cpu@1.20", "--shape", "past=3", "--json").json
    assert {Path(each["model"]) for each in scanned["targets"]} == set(folder.glob("*/*.onnx"))
    timed = opcheck("bench", "--duration", "0.01", "--json").json
    (run,) = timed["runs"]
    times = {Path(p["runs"][0]["model"]).stem: p["runs"][0]["median_ms"] for p in timed["parts"]}
    assert run["next_token_ms"] == times.pop("decoder_with_past_model")
    assert run["first_token_ms"] == pytest.approx(sum(times.values())) and timed["outputs_match"]


def rewrite_json(path, change):
    change(settings := json.loads(path.read_text()))
    path.write_text(json.dumps(settings, indent=1))


def swap_words(tokenizer):
    tokenizer["model"]["vocab"] |= {"w0": 5, "w1": 4}


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("tokenizer.json", dict, None),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", swap_words, "another vocabulary"),
        ("tokenizer.json", lambda each: each.update(post_processor=None), "in another way"),
        ("config.json", lambda each: each.update(eos_token_id=3), "other rules"),
    ],
)
def test_another_folders_settings_must_do_the_same(folder, name, change, said):
    file = shutil.copytree(folder, Path("other")) / name
    rewrite_json(file, change) if change else file.unlink()
    with rehearsed(folder) as found:
        verdict = compare_settings(found, paired_parts(folder, Path("other"))[1])
    assert verdict.passed is (said is None) and (said or "") in (verdict.problem or "")


def test_verify_refuses_a_folder_that_lacks_its_tokenizer(folder):
    shutil.rmtree(folder / "onnx")
    write_model(folder, CLEAN)
    (shutil.copytree(folder, Path("other")) / "tokenizer.json").unlink()
    refused = opcheck("verify", "model", "other")
    assert refused.code == 3 and "has no tokenizer.json" in refused.words


def test_a_decoder_is_not_judged_on_made_up_states(folder):
    (folder / "onnx/encoder_model.onnx").unlink()
    for model in ("model", "model/onnx/decoder_model.onnx"):
        refused = opcheck("patch", model, *HALVE)
        assert refused.code == 2 and "reads what an encoder gives" in refused.words


def test_the_precision_that_genai_loads_is_the_part(tmp_path):
    wide, narrow = (write_model(tmp_path, CLEAN, name=f"model{end}.onnx") for end in ("", "_int4"))
    assert ModelFolder.at(tmp_path).parts == (wide,)
    write_json(tmp_path / "genai_config.json", model={"decoder": {"filename": narrow.name}})
    assert ModelFolder.at(tmp_path).parts == (narrow,)
