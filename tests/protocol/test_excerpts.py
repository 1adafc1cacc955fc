"""An export reaches the center whole, without the weights that the center has."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save_file

from easgd.exchange.client.session import Session
from easgd.exchange.client.uploads import Parcel, upload
from easgd.leasing import excerpts
from easgd.protocol import messages as m
from easgd.server.export import Export
from support.processes import scratch_folder

SIZE = 40_000
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def deliver(folder, center):
    """The files that the center gets, the bytes of payload that it took, and the number of requests."""
    received = []
    export = Export(lambda files, summary: received.append(files))
    calls = list(upload(Session("a"), 1, Parcel(folder, excerpts.find_excerpts(folder, center, lambda: None))))
    for call in calls:
        request, payload = m.decode_request(m.encode(call.request, call.payload))
        assert export.add(request, payload, torch.cat([tensor.flatten() for tensor in center]), max_bytes=2**30)
    export.publish(None, 0.0)
    return received[0], sum(len(call.payload) for call in calls), len(calls)


@given(st.lists(st.tuples(st.integers(0, 40), st.sampled_from(DTYPES), st.booleans()), min_size=1, max_size=8))
def test_only_tensors_that_differ_from_the_centers_are_sent(kinds):
    folder = scratch_folder()
    center = [torch.rand(size) for size, *_ in kinds]
    saved = {}
    changed = 0
    for number, (tensor, (_, dtype, differs)) in enumerate(zip(center, kinds, strict=True)):
        saved[f"renamed.{9 - number}"] = own = (-1 - tensor if differs else tensor).to(dtype, copy=True)
        changed += own.nbytes * differs
    save_file(saved, folder / "model.safetensors", {"format": "pt"})
    files = files_in(folder)
    header = len(files["model.safetensors"]) - sum(tensor.nbytes for tensor in saved.values())
    with pytest.MonkeyPatch.context() as patch:
        for module in m, excerpts:
            patch.setattr(module, "CHUNK_VALUES", 16)
        assert deliver(folder, center)[:2] == (files, header + changed)


def test_other_files_and_tensors_arrive_as_they_are(tmp_path):
    center = [torch.zeros(3), torch.tensor(2.0)]
    tensors = {"count": torch.arange(3), "signed": -center[0], "same": center[0], "tied": center[0].clone()}
    save_file(tensors | {"scale": center[1]}, tmp_path / "model.safetensors")
    (tmp_path / "folder.safetensors").mkdir()
    (tmp_path / "folder.safetensors" / "text.safetensors").write_text("not what its name says")
    (tmp_path / "empty.safetensors").touch()
    assert deliver(tmp_path, center)[0] == files_in(tmp_path)


def test_many_small_tensors_take_few_requests(tmp_path):
    center = list(torch.rand(3 * m.MAX_EXCERPTS, 4))
    save_file({str(number): tensor.clone() for number, tensor in enumerate(center)}, tmp_path / "model.safetensors")
    files, _, requests = deliver(tmp_path, center)
    assert files == files_in(tmp_path) and requests == 4


def test_a_center_refuses_an_excerpt_beyond_its_values():
    request = m.Upload(("a", "first", 1), 1, "file", 0, [m.Excerpt(3, 2, "float32")])
    with pytest.raises(m.ProtocolError, match="too many"):
        Export(None).add(request, b"", torch.zeros(4), max_bytes=100)


def test_if_the_center_makes_other_bytes_of_an_excerpt_the_workers_are_sent(world, monkeypatch):
    made = []

    def differently(excerpts, center):
        made.extend(excerpts)
        return bytes(16)

    monkeypatch.setattr("easgd.server.export._excerpted", differently)
    weights = world.learner("a", steps=8).wait().weights
    (saved,) = load(bytes(world.center.disk.export["model.safetensors"])).values()
    assert made and torch.equal(saved, weights)


def test_a_job_with_no_evaluation_ends_with_one_download_and_sends_no_weights_back(world):
    written, fetched, uploaded = {}, Counter(), []

    def export(folder):
        save_file({"renamed": learner.weights.detach().bfloat16()}, folder / "model.safetensors")
        written.update(files_in(folder))

    def count(frames, answer):
        request, payload = m.decode_request(frames)
        if isinstance(request, m.Fetch):
            fetched[request.source] += request.size
        if isinstance(request, m.Upload):
            uploaded.append(len(payload))
        return answer()

    world.center.watch = count
    learner = world.learner("a", size=SIZE, job={"export": export})
    learner.wait()
    assert written.items() <= world.center.disk.export.items() and 0 < sum(uploaded) < 1000
    assert (fetched["candidate"], fetched["best"]) == (0, SIZE)
