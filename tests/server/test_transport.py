"""ZeroMQ between real processes: cut connections, slow links, and a center that is killed."""

import copy
import gc
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import easgd
from easgd.protocol import channel, segments
from easgd.protocol import messages as m
from support.centers import Center, Proxy
from support.processes import wait_until
from support.walker import Walker


@given(payload=st.binary(max_size=3000), size=st.integers(1, 4000))
def test_a_message_cut_into_segments_is_put_together_again(payload, size):
    message, assembly = m.encode(m.Ok(), payload), segments.Assembly()
    *leading, last = segments.cut(message, size)
    for marker, segment in leading:
        assert marker == segments.SEGMENT
        assembly.add(segment)
    assert [bytes(frame) for frame in assembly.complete(last)] == message and len(leading) < segments.MAX_SEGMENTS


@given(payload=st.binary(max_size=40) | st.sampled_from([b"\n", b"=\n\n", bytes(segments.MAX_JOINED_BYTES)]))
def test_a_short_message_goes_as_one_frame_and_is_split_again(payload):
    reply = m.encode(m.Rejected("two\nlines"), payload)
    for message in (reply, [segments.envelope(1, reply), *reply], [segments.SEGMENT, payload], [segments.SEGMENT]):
        joined = segments.join(message)
        assert segments.split(joined) == message and (len(joined) == 1 or len(payload) > 40)


@pytest.mark.e2e
def test_each_exchange_takes_effect_once_however_the_connection_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(channel, "SILENCE_SECONDS", 0.5)
    center, size = Center(tmp_path, "--absence", 600), m.CHUNK_VALUES + 7
    with Proxy(center) as proxy:
        walker = Walker(proxy.address, size, timeout=200)
        proxy.cut("Seed", 2, "reply")
        walker.walk(1, by=0.0)
        twin = copy.deepcopy(walker).walk(1, by=0.0).walk(2)
        assert center.status()["live_workers"] == 2, "a copy is a new worker"
        for cuts, phase in enumerate(("before", "midway", "reply", "silently"), 2):
            proxy.cut("Push", 1, phase)
            while proxy.cuts < cuts:
                walker.walk(2).center()
        proxy.cut("Fetch", 1, "reply")
        while proxy.cuts < 6:
            walker.walk(2)
        twin.optimizer.finish()
        dropped = Walker(center.address, size).walk(1, by=0.0)
        del dropped
        wait_until(lambda: gc.collect() + 1 and center.status()["live_workers"] == 1, "a dropped optimizer to leave")
        walker.optimizer.finish()
    assert center.stop() == 0
    total = center.snapshot()["center"]["parameter 0"] + walker.x + twin.x
    torch.testing.assert_close(total, walker.walked + twin.walked, rtol=0, atol=1e-9)


@pytest.mark.e2e
def test_the_bytes_of_a_chunk_are_seen_to_move_before_all_of_it_has_arrived(tmp_path, monkeypatch):
    heard, note_bytes, size = [], channel.Channel.note_bytes, 10_000
    monkeypatch.setattr(channel.Channel, "note_bytes", lambda *args: (heard.append(args[1]), note_bytes(*args)))
    with Proxy(Center(tmp_path), bytes_per_second=100_000) as proxy:
        Walker(proxy.address, size, rule="delayed").optimizer.finish()
    assert sum(heard) >= 4 * 8 * size > 8 * max(heard)  # a seed, a fetch, a push and a fetch, each one chunk


@pytest.mark.e2e
def test_a_killed_center_resumes_past_a_damaged_snapshot_and_a_dead_one_is_named(tmp_path, caplog):
    center = Center(tmp_path, "--snapshot-every", 0.2)
    walker = Walker(center.address, timeout=200).walk(9, by=1.0)
    wait_until(lambda: walker.walk(2, by=0.0) and (tmp_path / "snapshots" / "previous.pt").exists(), "two snapshots")
    center.stop(signal.SIGKILL)
    (tmp_path / "snapshots" / "new.pt").write_bytes(b"PK")
    with pytest.raises(easgd.ExchangeError, match=f"{center.address} has been out of reach.*nothing accepts"):
        Walker(center.address, timeout=0.5).walk(1)
    center.start()
    walker.optimizer.finish()
    assert "has restarted" in caplog.text and "resumes from its snapshot" in center.process.output
    assert walker.center()[0] > 3
