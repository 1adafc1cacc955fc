"""Arguments, paths and host names stay text."""

import asyncio
import re
import subprocess
import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from easgd.launch.hosts import Host, parse_hosts
from easgd.launch.session import BOOTSTRAP, Command, Request, kept
from easgd.launch.ssh import SshConnection, shell_command
from easgd.launch.supervision import Course
from easgd.launch.view import Log, table
from easgd.launch.worker import Script
from easgd.protocol.messages import NAME_PATTERN
from easgd.protocol.security import Address
from easgd.util.errors import UsageError

AWKWARD = st.text(" \t\n'\"`$\\;&|<>()*?~#!%{}=-ü€a", min_size=1, max_size=12)


@settings(max_examples=20)
@given(name=AWKWARD)
def test_the_interpreters_path_survives_a_shell(tmp_path_factory, name):
    home = tmp_path_factory.mktemp("home")
    (home / name).write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
    (home / name).chmod(0o700)
    for python in (str(home / name), f"~/{name}"):
        output = subprocess.check_output(["sh", "-c", shell_command(python)], cwd=home, timeout=30, text=True)
        assert output.split("\0")[:-1] == BOOTSTRAP


@settings(max_examples=3)
@given(st.lists(AWKWARD, min_size=10))
@example(["", "caf\udce9", "stop", "x" * 50_000])
def test_arguments_reach_a_command_as_they_are(words):
    async def echoed():
        program = "import json, sys; print('easgd-reply', json.dumps(sys.argv[1:]))"
        request = Request([Command([sys.executable, "-Sc", program, *words])])
        async with kept([sys.executable, *BOOTSTRAP], request, print) as session:
            return await session.reply()

    assert asyncio.run(echoed()) == words


@given(st.lists(st.text("aA_2-.@:/;$'ü" + "center", min_size=1, max_size=70) | st.just("center"), min_size=1))
def test_labels_are_distinct_and_safe_whatever_the_names(names):
    hosts = parse_hosts(",".join(names + names), None, None)
    assert [host.name for host in hosts] == names + names
    assert len({host.label.lower() for host in hosts} - {"center"}) == len(hosts)
    assert all(re.fullmatch(NAME_PATTERN, f"{host.label}_gpu15") for host in hosts)


def test_a_host_name_is_never_an_option_of_ssh(tmp_path):
    assert SshConnection(Host("-V", "V"), tmp_path, print).ssh([])[-2:] == ["--", "-V"]


def test_hosts_as_people_type_them():
    assert [host.name for host in parse_hosts(" local, me@attic,", None, None)] == ["local", "me@attic"]
    for text in (",", "attic rented"):
        with pytest.raises(UsageError, match="--hosts"):
            parse_hosts(text, None, None)


def test_a_hosts_output_cannot_steer_the_terminal():
    assert "\\x1b[2J" in table(None, {"attic": (Course(), "\x1b[2J")})


def test_a_log_takes_an_argument_that_is_not_utf8(tmp_path):
    Log(tmp_path / "log")("caf\udce9")
    assert (tmp_path / "log").read_text() == "caf\\udce9\n"


def test_each_gpu_gets_a_worker_or_a_rank():
    server = Address("127.0.0.1", 1)
    commands = Script(["a.py", "-x"]).commands("python", "project", "attic", ["2", "3"], server)
    assert [command.directory for command in commands] == ["project", "project_gpu1"]
    assert [command.arguments for command in commands] == [["python", "a.py", "-x"]] * 2
    assert [command.environment["CUDA_VISIBLE_DEVICES"] for command in commands] == ["2", "3"]
    assert len({command.environment["EASGD_WORKER_ID"] for command in commands}) == 2
    script = Script(["-m", "easgd.train", "--n"], as_islands=True)
    (island,) = script.commands("python", "project", "attic", ["2", "3"], server)
    assert island.arguments[-5:] == ["--nproc-per-node=2", "--module", "--", "easgd.train", "--n"]
