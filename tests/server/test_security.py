"""The token, and what a bad message can and cannot do."""

import socket

import pytest
import torch
import zmq

import easgd
from easgd.protocol import messages as m
from easgd.protocol.security import Keys
from support import runs
from support.centers import Center, Proxy
from support.models import mlp, take_steps
from support.processes import command, free_port

TOKEN = "correct horse battery staple"


def join(address):
    model = mlp()
    optimizer = easgd.EASGD(model.parameters(), 0.1, 2, server=address, timeout=20)
    take_steps(model, optimizer, 3)
    return model, optimizer


def test_another_address_than_loopback_is_refused_without_a_token(tmp_path):
    center = command("easgd.center", "--listen", f"0.0.0.0:{free_port()}", "--dir", tmp_path / "center")
    assert center.wait() == 2 and "needs a token" in center.output and not (tmp_path / "center").exists()


def test_a_taken_port_or_folder_is_one_clear_line(tmp_path):
    first = Center(tmp_path / "a")
    for listen, folder, cause in [
        (first.address, "b", "already in use"),
        ("127.0.0.1:0", "a", "another job is running"),
    ]:
        second = command("easgd.center", "--listen", listen, "--dir", tmp_path / folder)
        assert second.wait() == 2 and cause in second.output and len(second.output.splitlines()) == 1


@pytest.mark.parametrize(
    ("at_center", "at_worker", "message"),
    [(TOKEN, "wrong", "rejected the token"), (TOKEN, "", "needs a token"), ("", TOKEN, "has no token")],
)
def test_tokens_that_differ_get_a_clear_error(tmp_path, monkeypatch, at_center, at_worker, message):
    center = Center(tmp_path, env={"EASGD_TOKEN": at_center})
    monkeypatch.setenv("EASGD_TOKEN", at_worker)
    with pytest.raises(easgd.ExchangeError, match=message):
        join(center.address)


def test_a_proxy_with_no_center_behind_it_is_not_taken_for_a_wrong_token(tmp_path, monkeypatch):
    monkeypatch.setenv("EASGD_TOKEN", TOKEN)
    with Proxy(Center(tmp_path, start=False)) as proxy, pytest.raises(easgd.ExchangeError, match="out of reach"):
        easgd.EASGD(mlp().parameters(), 0.1, 2, server=proxy.address, timeout=2).step()


def test_the_link_is_encrypted_and_the_centers_public_key_alone_opens_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("EASGD_TOKEN", TOKEN)
    center = Center(tmp_path)
    with Proxy(center) as proxy:
        proxy.cut("Hello", 1, "before")
        join(proxy.address)[1].finish()
    assert proxy.cuts == 0
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
        stranger.curve_serverkey = zmq.curve_public(Keys.find().center_secret)
        refusals = stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH)
        stranger.connect(f"tcp://{center.address}")
        assert refusals.poll(20_000)
        refusals.close()


def test_a_job_with_a_token_writes_it_nowhere(tmp_path):
    (token_file := tmp_path / "token").write_bytes(b"\xef\xbb\xbf" + TOKEN.encode() + b"\r\n")
    center = Center(tmp_path / "out" / "center", "--token-file", token_file)
    worker = center.train(tmp_path / "out" / "worker", env={"EASGD_TOKEN": TOKEN})
    assert worker.wait() == center.process.wait() == 0 and runs.summary(center.folder)["status"] == "completed"
    written = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in data for data in [*written, (worker.output + center.process.output).encode()])


def test_malformed_and_oversized_messages_cost_only_their_sender(tmp_path):
    center = Center(tmp_path)
    model, optimizer = join(center.address)
    with socket.create_connection(("127.0.0.1", center.port)) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\n\r\n" * 100)
    with zmq.Context() as context, context.socket(zmq.DEALER) as sender:
        sender.linger, sender.rcvtimeo = 0, 20_000
        hang_ups = sender.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        sender.connect(f"tcp://{center.address}")
        for frames in ([b""], [b"\x80\x04pickle"], [b"easgd/%d {" % m.VERSION], [b"a", b"b", b"c"]):
            sender.send_multipart(frames)
            assert isinstance(m.decode_reply(sender.recv_multipart())[0], m.Refused)
        for _ in range(2000):  # and never reads the replies
            sender.send_multipart(m.encode(m.StatusRequest()))
        take_steps(model, optimizer, 4)
        while sender.poll(500):
            sender.recv_multipart()
        sender.send(bytes(m.MAX_SEALED_BYTES + 1))
        assert hang_ups.poll(20_000)
        hang_ups.close()
    take_steps(model, optimizer, 4)
    optimizer.finish()
    assert center.status()["exchanges"] == optimizer.stats().exchanges == 7


def test_the_largest_frame_fits_under_encryption(tmp_path, monkeypatch):
    monkeypatch.setenv("EASGD_TOKEN", TOKEN)
    x = torch.ones(m.CHUNK_VALUES, dtype=torch.float64, requires_grad=True)
    optimizer = easgd.EASGD([x], 0.1, 1, server=Center(tmp_path).address, wire="bf16", timeout=10)
    optimizer.finish()
    assert torch.equal(optimizer.center()[0], x)
