"""Under the real launcher: restarts, signals, and the installed package."""

import signal
import subprocess
import sys
import sysconfig
import venv

import pytest

from easgd.train import _is_first_to_say
from support import runs
from support.processes import TESTS, Program, free_port, is_alive, kill, torchrun, wait_until

REPOSITORY = TESTS.parent


def agents(nodes, folder, *overrides, flags=(), **toy):
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    shape = [f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}", *flags]
    job = ["-m", "easgd.train", *runs.TOY, f"run.dir={folder}", *overrides]
    return [torchrun(*rendezvous, *shape, *job, env=runs.toy_environment(folder, **toy)) for _ in range(nodes)]


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.e2e
def test_a_worker_killed_twice_is_restarted_and_the_run_finishes(tmp_path, unbroken, nodes):
    folder = tmp_path / "run"
    launchers = agents(nodes, folder, flags=["--max-restarts=3"], faults=[[1, 15, "kill"], [1, 25, "kill"]])
    assert [launcher.wait() for launcher in launchers] == [0] * nodes, launchers[0].output
    assert runs.summary(folder)["resumed_from_step"] == 30
    runs.assert_same_center(folder, unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.e2e
def test_a_signal_to_the_launcher_leaves_a_checkpoint_and_no_process(tmp_path, number):
    folder, endless = tmp_path / "run", ["easgd.tau=1000", "checkpoint.every_steps=null"]
    (launcher,) = agents(1, folder, *endless, "train.epochs=1000", step_seconds=0.1)
    wait_until(lambda: len(runs.rows_seen(folder, 0)) > 5, "training to start")
    workers = launcher.process.children()
    try:
        launcher.process.send_signal(number)
        wait_until(lambda: not any(map(is_alive, workers)), "the workers to exit within the grace time", 25)
    finally:
        for worker in workers:
            kill(worker)
    stopped_at = runs.checkpoint(folder)["step"]
    runs.train(folder, *endless, f"train.epochs={stopped_at // 15 + 1}")
    assert runs.summary(folder)["resumed_from_step"] == stopped_at > 5


def test_a_mistake_is_reported_once(tmp_path):
    (launcher,) = agents(1, tmp_path / "run", "easgd.tua=3")
    assert launcher.wait() != 0
    assert launcher.output.count("easgd: error: easgd.tua is not a setting; did you mean easgd.tau?") == 1
    assert not (tmp_path / "run").exists()


def test_of_two_ranks_with_one_error_only_the_first_speaks_and_without_torchrun_each_does(tmp_path):
    (attempt := tmp_path / "attempt_0").mkdir()
    turns = [("a", attempt), ("a", attempt), ("b", attempt), ("a", tmp_path), ("a", tmp_path)]
    assert [_is_first_to_say(ValueError(text), folder) for text, folder in turns] == [True, False, True, True, True]


def run(*arguments, **options):
    program = Program(*arguments, **options)
    assert program.wait() == 0, program.output


def install(requirement, folder):
    flags = ["--no-deps", "--no-build-isolation", "--no-compile"]
    run(sys.executable, "-m", "pip", "install", *flags, "--target", folder, requirement)


@pytest.mark.e2e
def test_the_command_works_installed_outside_the_checkout(tmp_path):
    """Every process here starts from scratch, as a user's does."""
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=REPOSITORY)
    venv.create(tmp_path / "env")
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    install(*tmp_path.glob("*.whl"), packages)
    # The dependencies are borrowed. A path file is not searched for more of them, so the checkout stays unseen.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    job = ["-m", "easgd.train", "+experiment=lstm", "train.epochs=0.05"]
    run(tmp_path / "env/bin/python", *launch, *job, cwd=tmp_path)
    (folder,) = tmp_path.glob("outputs/lstm-*")
    assert runs.summary(folder)["status"] == "completed"


@pytest.mark.skipif(not (REPOSITORY / ".git").exists(), reason="not a git checkout")
def test_an_install_from_git_has_every_module_and_config(tmp_path):
    install(f"git+file://{REPOSITORY}", tmp_path)
    listing = ["git", "ls-tree", "-r", "--name-only", "HEAD", "src", "configs"]
    names = subprocess.check_output(listing, cwd=REPOSITORY, text=True, timeout=60).split()
    installed = {path.relative_to(tmp_path / "easgd") for path in tmp_path.glob("easgd/**/*") if path.is_file()}
    assert set(map(str, installed)) == {name.removeprefix("src/easgd/") for name in names}
