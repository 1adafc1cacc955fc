"""The character language model, its text files, and sampling."""

import pytest
import torch

from easgd.tasks.language_model import LanguageModel, TextFiles
from easgd.tasks.models.char_lstm import CharLSTMConfig
from easgd.util.errors import UsageError
from support import runs
from support.processes import command

TEXT = "the quick brown fox, naïve, jumps over the lazy dog\n" * 200


def task(tmp_path, data, **files):
    (tmp_path / "text").write_bytes(data)
    return LanguageModel(CharLSTMConfig(context=16), TextFiles(str(tmp_path / "text"), **files))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_file_gives_the_same_data_however_it_was_saved(tmp_path, encoding, line_end):
    saved = TEXT.replace("\n", line_end).encode(encoding)
    assert task(tmp_path, saved).fingerprint() == task(tmp_path, TEXT.encode("cp1252"), encoding="cp1252").fingerprint()


@pytest.mark.parametrize(
    ("data", "files", "message"),
    [
        (TEXT.encode() + b"\xff", {}, "not utf-8 at line 201; mend that line, or name the encoding"),
        (b"some\nbinary\0data", {}, "has a zero byte at line 2"),
        (b"short", {}, "too few for model.context=16"),
        (b"text", {"encoding": "klingon"}, "not a text encoding"),
        (TEXT.encode(), {"val": "/no/such/file"}, "data.val=/no/such/file cannot be read"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(tmp_path, data, files, message):
    with pytest.raises(UsageError, match=message):
        task(tmp_path, data, **files)


def test_windows_cover_a_split_once_and_a_new_character_is_unknown(tmp_path):
    (tmp_path / "val").write_text("the ?" * 8)
    model = task(tmp_path, TEXT.encode(), val=str(tmp_path / "val"))
    alphabet = model.build_model().alphabet + "?"
    windows = model.batch("val", torch.arange(model.size("val"))).T
    assert ["".join(alphabet[id] for id in window) for window in windows] == ["the ?the ?the ?th", "he ?the ?the ?the"]
    assert model.size("train") == (len(TEXT) * 95 // 100 - 1) // 16


@pytest.mark.e2e
def test_it_learns_a_text_and_continues_it(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    settings = [f"data.train={tmp_path / 'text'}", "model.context=16", "model.hidden_size=64", "train.epochs=8"]
    job = command("easgd.train", "+experiment=lm", *settings, f"run.dir={tmp_path / 'run'}")
    assert job.wait() == 0, job.output
    assert runs.summary(tmp_path / "run")["metrics"]["test"]["perplexity"] < 1.5
    sampler = command("easgd.sample", tmp_path / "run", "--prompt", "the quick", "--length", 17, "--temperature", 0.1)
    assert sampler.wait() == 0 and sampler.output == "the quick brown fox, naïve\n"
    mistaken = command("easgd.sample", tmp_path)
    assert mistaken.wait() == 2 and "does not hold the model" in mistaken.output
