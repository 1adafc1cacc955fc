"""The transformer, its export, and the job."""

from itertools import islice

import pytest
import torch

from easgd.data.token_stream import Documents
from easgd.tasks.gpt import NextToken
from easgd.tasks.models.gpt import GPT, GPTConfig
from easgd.util.errors import UsageError
from support import runs
from support.processes import command
from support.settings import quick_load

TEXT = "the quick brown fox, naïve, jumps over the lazy dog\n" * 400
SMALL = {"vocab_size": 270, "context": 16, "width": 32, "layers": 2, "heads": 2}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


@pytest.mark.parametrize("millions", [1, 12, 124])
def test_a_size_has_as_many_weights_as_its_name_says(millions):
    config, _ = quick_load(["+experiment=gpt", f"size={millions}m"])
    with torch.device("meta"):
        assert round(sum(p.numel() for p in GPT(GPTConfig(**config.model)).parameters()) / 1e6) == millions


def test_drawing_with_a_cache_equals_reading_the_whole_window_also_past_the_context():
    model = GPT(GPTConfig(**SMALL)).double().eval()
    for weight in model.parameters():
        weight.detach().normal_()
    window = [1, 2, 3]
    for token in islice(model.generate(window.copy(), 1e-9, torch.Generator()), 40):
        assert token == model(torch.tensor([window]))[0, -1].argmax()
        window = [*window, token] if len(window) < 16 else [*window[8:], token]


def test_the_splits_share_no_token_and_windows_cover_each_once(text):
    task = NextToken(GPTConfig(**SMALL), Documents(train=str(text)))
    whole, start = torch.tensor(task._streams.tokens["train"].tolist()), 0
    for split, length in [
        ("train", len(whole) - 2 * (len(whole) // 20)),
        *[(s, len(whole) // 20) for s in ("val", "test")],
    ]:
        targets = task.batch(split, torch.arange(task.size(split)))[:, 1:].flatten()
        assert torch.equal(targets, whole[start + 1 :][: len(targets)]) and 0 < length - len(targets) <= 16
        start += length


def test_a_short_text_and_an_impossible_shape_are_refused(text):
    with pytest.raises(UsageError, match=r"tokens, too few for model.context=4096"):
        NextToken(GPTConfig(context=4096), Documents(train=str(text)))
    with pytest.raises(UsageError, match=r"model.width=128 must be a multiple of twice model.heads"):
        quick_load(["+experiment=gpt", "model.heads=3"])
    with pytest.raises(UsageError, match=r"size is a setting of \+experiment=gpt only"):
        quick_load(["+experiment=lm", "size=12m"])


@pytest.mark.e2e
def test_two_workers_learn_a_text_on_a_budget_of_tokens_and_transformers_loads_the_export(tmp_path, text):
    folder, shape = tmp_path / "run", [f"model.{key}={value}" for key, value in SMALL.items()]
    runs.train(folder, f"data.train={text}", *shape, "train.batch_size=8", "train.tokens=3e4", job=["+experiment=gpt"])
    summary = runs.summary(folder)
    assert 0 <= 16 * summary["samples"] - 3e4 < 2 * 8 * 16 and summary["metrics"]["test"]["perplexity"] < 1.5
    sampler = command("easgd.sample", folder, "--prompt", "the quick", "--length", 40, "--temperature", 0.1)
    assert sampler.wait() == 0 and len(sampler.output) > 50 and TEXT.startswith(sampler.output[:-1])

    transformers = pytest.importorskip("transformers")
    ids = transformers.AutoTokenizer.from_pretrained(folder / "model")(TEXT[:20], return_tensors="pt")["input_ids"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    ours = GPT(GPTConfig(**SMALL))
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(theirs(ids).logits, ours(ids), rtol=1e-4, atol=1e-4)
    assert (
        ids[0].tolist()
        == NextToken(GPTConfig(**SMALL), Documents(train=str(text)))._tokens["train"][: ids.shape[1]].tolist()
    )
