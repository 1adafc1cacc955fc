"""The keeper, as a real process on this machine."""

import asyncio
import fcntl
import gc
import sys

from easgd.launch import session as sessions
from easgd.launch.session import BOOTSTRAP, CUT_OFF, Command, Request, kept

KEEPER = [sys.executable, *BOOTSTRAP]
SAVES_ON_SIGTERM = Command(["sh", "-c", "trap 'echo saved; exit' TERM; echo easgd-reply {}; sleep 600 & wait"])


def outcome(request):
    async def run():
        async with kept(KEEPER, request, print) as session:
            return await session.wait(), list(session.tail)

    return asyncio.run(run())


def test_exit_codes_tell_a_failure_from_a_kill_and_from_a_lost_connection():
    assert outcome(Request([Command(["sh", "-c", "printf 'a\rb'; exit 255"])])) == (1, ["a", "b"])
    assert outcome(Request([Command(["sh", "-c", "kill -9 $$"]), Command(["sleep", "600"])]))[0] == 137
    code, (line,) = outcome(Request([Command(["/no/such/python"])]))
    assert code == 127 and "/no/such/python" in line


def test_a_keeper_that_ends_while_it_is_written_to_leaves_no_traceback(caplog):
    async def run():
        larger_than_a_pipe = Request([], token="x" * 2**20)
        async with kept(["sh", "-c", "read line; exit 3"], larger_than_a_pipe, print) as session:
            return await session.wait()

    assert asyncio.run(run()) == 3
    gc.collect()
    assert "BrokenPipeError" not in caplog.text


def test_it_ends_its_commands_when_the_heartbeats_stop(monkeypatch):
    monkeypatch.setattr(sessions, "HEARTBEAT_SECONDS", 600)
    assert outcome(Request([Command(["sleep", "600"])], patience=0.1)) == (CUT_OFF, [])


def test_it_does_not_wait_for_a_stuck_predecessor_once_the_launcher_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "HEARTBEAT_SECONDS", 600)
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert outcome(Request([Command(["echo", "ran"])], claim=str(tmp_path), patience=0.1)) == (CUT_OFF, [])


def test_a_new_keeper_lets_the_old_one_save_before_it_takes_the_folder(tmp_path):
    async def run():
        async with kept(KEEPER, Request([SAVES_ON_SIGTERM], claim=str(tmp_path), token="old"), print) as old:
            await old.reply()
            reader = Command(["sh", "-c", 'cat "$EASGD_TOKEN_FILE"; echo; stat -c %a "$EASGD_TOKEN_FILE"'])
            async with kept(KEEPER, Request([reader], claim=str(tmp_path), token="new"), print) as new:
                assert (await new.wait(), list(new.tail)) == (0, ["new", "600"])
            assert (await old.wait(), list(old.tail)) == (CUT_OFF, ["saved"])

    asyncio.run(run())
    assert not (tmp_path / "token").exists()
