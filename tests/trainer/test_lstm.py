"""The main job: its model, its data and its result."""

import json
from collections import Counter
from contextlib import closing
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from benchmarks.simulator.network import Route
from easgd.cli.settings import load
from easgd.data import icd10
from easgd.data.cache import cached
from easgd.data.tokens import TokenRows, train_tokenizer
from easgd.tasks.classification import classification_metrics, classification_totals
from easgd.tasks.models.lstm import LSTMClassifier, LSTMConfig
from easgd.training.jobs.leased import LeasedJob
from easgd.training.progress import Progress
from easgd.training.worker import Worker
from support import runs
from support.processes import command, torchrun
from support.simulation import Simulation

MAIN_JOB = ["+experiment=lstm", "backend=cpu", "eval.every_epochs=2"]
ON_A_CENTER = ["easgd.fragments=4", "exchange=server"]
SMALL = ["model.hidden_size=32", "model.embedding_size=64", "model.dropout=0.3", "optimizer.lr=0.02"]


def small_lstm(**settings):
    torch.manual_seed(0)
    return LSTMClassifier(LSTMConfig(embedding_size=6, hidden_size=5, **settings), 30, 4).double().eval()


@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=5), layers=st.integers(1, 2), both=st.booleans())
def test_padding_never_changes_a_prediction(lengths, layers, both):
    model = small_lstm(layers=layers, bidirectional=both, linear_sizes=[7])
    tokens, lengths = torch.randint(2, 30, (len(lengths), 12)), torch.tensor(lengths)
    alone = [model(row[None, :length], length[None]) for row, length in zip(tokens, lengths, strict=True)]
    torch.testing.assert_close(model(tokens, lengths), torch.cat(alone), rtol=0, atol=1e-12)


def test_the_two_directions_equal_torchs_own_bidirectional_lstm():
    model, stock = small_lstm(), nn.LSTM(6, 5, bidirectional=True, batch_first=True).double()
    back = {f"{name}_reverse": value for name, value in model.back[0].state_dict().items()}
    stock.load_state_dict(model.ahead[0].state_dict() | back)
    tokens = torch.randint(2, 30, (3, 7))
    expected = model.linears[0](stock(model.embedding(tokens))[0].amax(dim=1))
    torch.testing.assert_close(model(tokens, torch.tensor([7, 7, 7])), expected)


def test_gates_start_orthogonal_with_the_forget_gate_open():
    lstm = small_lstm(forget_bias=2.0).ahead[0]
    for gate in lstm.weight_hh_l0.chunk(4):
        torch.testing.assert_close(gate @ gate.T, torch.eye(5).double(), atol=1e-5, rtol=0)
    assert (lstm.bias_ih_l0 + lstm.bias_hh_l0).tolist() == [0] * 5 + [2] * 5 + [0] * 10


@given(texts=st.lists(st.text(max_size=30), min_size=1, max_size=40), batch_size=st.integers(1, 9))
def test_batches_hold_every_row_once_with_its_own_tokens(texts, batch_size):
    tokenizer = train_tokenizer(texts, vocab_size=50, max_length=10)
    rows, generator = TokenRows.encode(tokenizer, texts), torch.Generator().manual_seed(0)
    batches = rows.batches_by_length(torch.randperm(len(texts)), batch_size, generator)
    assert sorted(torch.cat(list(batches)).tolist()) == list(range(len(texts)))
    for batch in batches:
        for row, tokens, length in zip(batch, *rows.padded(batch), strict=True):
            assert tokens[:length].tolist() == (tokenizer.encode(texts[row]).ids or [1]) and not tokens[length:].any()


def test_metrics_on_a_worked_example():
    predicted, true = torch.tensor([0, 0, 1, 1, 1]), torch.tensor([0, 1, 1, 1, 2])
    metrics = classification_metrics(classification_totals(torch.eye(4)[predicted], true), 5, majority_class=2)
    assert [metrics[name] for name in ("accuracy", "macro_f1", "majority_baseline")] == pytest.approx([0.6, 4 / 9, 0.2])


def test_the_data_has_21_chapters_and_no_description_twice():
    splits = icd10.load()
    assert {split: len(rows) for split, rows in splits.items()} == {"train": 7805, "val": 1878, "test": 2293}
    assert len({label for _, label in splits["train"]}) == 21
    assert max(Counter(text for rows in splits.values() for text, _ in rows).values()) == 1
    assert icd10.split_of("A00") == icd10.split_of("A00.9")


def test_the_cache_builds_once_and_again_when_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds = iter(range(9))

    def fetch(key):
        return cached("numbers", key, lambda: {"build": next(builds)})["build"]

    assert [fetch("a"), fetch("a"), fetch("b")] == [0, 0, 1]
    for path in tmp_path.rglob("*.pt"):
        path.write_bytes(b"")
    assert [fetch("a"), fetch("a")] == [2, 2]


def test_a_sparse_embedding_trains_with_momentum_sgd(tmp_path):
    settings = (
        "model.sparse=true model.bidirectional=false optimizer.name=sgd optimizer.lr=0.5 optimizer.weight_decay=0"
    )
    job = command(
        "easgd.train", "+experiment=lstm", *settings.split(), *SMALL[:2], "train.epochs=1.5", f"run.dir={tmp_path}"
    )
    assert job.wait() == 0, job.output
    test = runs.summary(tmp_path)["metrics"]["test"]
    assert test["accuracy"] > 1.5 * test["majority_baseline"]


def run_the_main_job(folder, workers, *settings):
    launch = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={workers}"]
    job = torchrun(*launch, "-m", "easgd.train", *MAIN_JOB, *settings, f"run.dir={folder}")
    assert job.wait() == 0, job.output
    return runs.summary(folder)


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("workers", "settings"),
    # A smaller model saves time, and ends just above the mark. These runs repeat exactly.
    [(1, ["train.epochs=4"]), (2, ["easgd.fragments=4", "train.epochs=6"])],
    ids=["bare", "allreduce"],
)
def test_the_main_job_reaches_73_percent(tmp_path, workers, settings):
    assert run_the_main_job(tmp_path, workers, *SMALL, *settings)["metrics"]["test"]["accuracy"] >= 0.73


def test_the_main_job_reaches_73_percent_on_a_center(tmp_path):
    """Its accuracy depends on the order in which the updates arrive, which only the virtual clock repeats."""

    def work(name, step_seconds):
        config, build_task = load([*MAIN_JOB, *ON_A_CENTER, "train.epochs=6", "checkpoint.every_seconds=null"])
        worker = Worker(config, build_task(), torch.device("cpu"), name)
        worker.local.register_step_pre_hook(lambda *_: world.clock.sleep(step_seconds))
        with closing(world.connector(name, Route(round_trip=0.002)).dial(config.exchange.timeout)) as driver:
            job = LeasedJob(worker, driver, tmp_path / name, Progress(visible=False))
            job.join()
            return job.run(stop=False)

    with Simulation() as world:
        workers = [world.clock.start(partial(work, *worker)) for worker in (("a", 0.02), ("b", 0.023))]
        summary, _ = map(world.clock.result, workers)
    assert summary.status == "completed" and min(summary.work["a"], summary.work["b"]) > 0.4
    assert summary.metrics["test"]["accuracy"] >= 0.73


@pytest.mark.e2e
def test_real_processes_take_the_main_job_on_a_center_to_its_export(tmp_path):
    summary = run_the_main_job(tmp_path, 2, *SMALL, *ON_A_CENTER, "train.epochs=1")
    assert (summary["status"], summary["samples"]) == ("completed", 7805)
    assert summary["metrics"].keys() == {"val", "test"}
    assert len(json.loads((tmp_path / "model" / "labels.json").read_text())) == 21
    assert all(weights.isfinite().all() for weights in load_file(tmp_path / "model" / "model.safetensors").values())
