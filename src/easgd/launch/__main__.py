"""Run one script on several machines, as one job:

    easgd launch --hosts local,attic,rented --dir outputs/bank -- finetune.py --learning_rate 2e-4
    easgd launch --hosts local,attic -- -m easgd.train +experiment=gpt data.train=input.txt

It copies the current folder to each host over SSH, starts a center and the script, and keeps them running until the job
has finished. Ctrl-C stops all, and the same command resumes. While it runs, the same command with more hosts adds them.
"""

import argparse
import asyncio
import hashlib
import json
import os
import shlex
import shutil
import signal
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

from easgd.cli.command import exit_code, new_parser, print_error
from easgd.cli.owner import printable
from easgd.launch import project
from easgd.launch.folder import JobFolder
from easgd.launch.hosts import LOCAL, Host, parse_hosts
from easgd.launch.job import Job
from easgd.launch.preparation import Cargo, check
from easgd.launch.requirements import requirements_of
from easgd.launch.session import ConnectionLostError, HostError
from easgd.launch.ssh import connect
from easgd.launch.view import Log
from easgd.launch.worker import Script
from easgd.util.clock import wait_until
from easgd.util.errors import ExchangeError, UsageError

ANSWER_SECONDS = 60.0


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = new_parser("launch", __doc__)
    parser.usage = "%(prog)s --hosts HOST,HOST,... [options] -- SCRIPT.py|-m MODULE [ARGUMENTS]"
    add = parser.add_argument
    add("--hosts", required=True, metavar="HOST,HOST,...", help="names as ssh takes them; `local` is this machine")
    add("--dir", type=Path, help="the job's folder here, for the model and the logs (default: a new one in outputs/)")
    add("--ssh-config", type=Path, metavar="FILE", help="passed to ssh -F")
    add("--python", metavar="PATH", help="an interpreter on the hosts that has the dependencies (default: build one)")
    add("--include", type=Path, action="append", default=[], metavar="PATH", help="copy this despite .gitignore")
    add("--center", default=LOCAL, metavar="HOST", help="the host that runs the center (default: this machine)")
    add("--islands", action="store_true", help="start one torchrun for a host's GPUs, in place of a worker for each")
    add("--check", action="store_true", help="only check the hosts")
    end = words.index("--") if "--" in words else len(words)
    arguments, unknown = parser.parse_known_args(words[:end])
    if unknown:
        parser.error(f"{shlex.join(unknown)} is not an option; put commas between hosts, and the script after --")
    arguments.command = words[end + 1 :]
    if not (arguments.command or arguments.check):
        parser.error("give the script after --, as in: easgd launch --hosts local,attic -- train.py")
    return arguments


def script_of(command: list[str]) -> Path | None:
    """None for a module. A script in the current folder is named relative to it, as the hosts will have it."""
    if command[0] == "-m" and len(command) > 1:
        return None
    if command[0].startswith("-") or not (script := Path(command[0])).is_file():
        raise UsageError(f"there is no script {command[0]}; after --, give SCRIPT.py or -m MODULE, without `python`")
    return script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script


def default_folder(command: list[str]) -> Path:
    """The same for the same command, so that it resumes, and new for any other."""
    name = command[1] if command[0] == "-m" else Path(command[0]).stem
    return Path("outputs", f"{name}-{hashlib.sha256(json.dumps(command).encode()).hexdigest()[:8]}")


def hosts_of(arguments: argparse.Namespace) -> tuple[list[Host], Host]:
    """The workers' hosts, and the center's."""
    config = arguments.ssh_config and str(arguments.ssh_config.expanduser().absolute())
    if config and not os.access(config, os.R_OK):
        raise UsageError(f"cannot read --ssh-config {arguments.ssh_config}")
    hosts = parse_hosts(arguments.hosts, arguments.python, config)
    center, *others = parse_hosts(arguments.center, arguments.python, config)
    if others:
        raise UsageError("--center takes one host")
    programs = ["rsync"] if all(host.is_local for host in [*hosts, center]) else ["ssh", "rsync"]
    if missing := [program for program in programs if not shutil.which(program)]:
        raise UsageError(f"easgd launch needs {' and '.join(missing)} on this machine")
    return hosts, replace(center, label="center")


def requirements_for(hosts: list[Host]) -> str:
    """Also if none of these hosts needs them, since one that is added later may."""
    try:
        return requirements_of(Path.cwd())
    except UsageError:
        if any(host.needs_environment for host in hosts):
            raise
        return ""


async def check_hosts(hosts: list[Host], cargo: Cargo) -> int:
    async def passes(host: Host) -> bool:
        try:
            async with connect(host, Log(None)) as connection:
                site = await check(connection, host, cargo)
        except (HostError, ConnectionLostError) as error:
            print(printable(f"{host.name}: failed: {error}"), flush=True)
            return False
        print(printable(f"{host.name}: {site.describe()}"), flush=True)
        return True

    return 0 if all(await asyncio.gather(*map(passes, hosts))) else 1


def add_to_running_job(folder: JobFolder, hosts: list[Host]) -> int:
    offer = folder.offer(hosts)
    answer = offer.with_suffix(".answer")
    if not wait_until(answer.exists, ANSWER_SECONDS, every=0.1):
        offer.unlink(missing_ok=True)
        raise ExchangeError(f"the launch in {folder.shown} does not answer; it may be ending")
    if not (added := json.loads(answer.read_bytes())):
        raise UsageError(f"this job is already running in {folder.shown}, on all of these hosts")
    print(printable(f"Added {', '.join(added)} to the job that is running in {folder.shown}."))
    return 0


def launch(arguments: argparse.Namespace) -> int:
    root = Path.cwd()
    hosts, center = hosts_of(arguments)
    command: list[str] = arguments.command
    includes: list[Path] = arguments.include
    script = script_of(command) if command else None
    if script:
        command = [str(script), *command[1:]]
        includes += [] if script.is_absolute() else [script]
    files = project.list_files(root, includes)
    size = sum((root / path).stat().st_size for path in files)
    for value in project.left_behind(root, files, command[1:]):
        print(printable(f"Warning: {value} is not copied to the hosts. If the script reads it, add --include {value}"))
    cargo = Cargo("", Path(), size, requirements_for([*hosts, center]))
    if arguments.check:
        is_apart = not center.is_local and center.name not in [host.name for host in hosts]
        return asyncio.run(check_hosts(hosts + [center] * is_apart, cargo))

    digest = hashlib.sha256(script.read_bytes()).hexdigest() if script else None
    folder = JobFolder(arguments.dir or default_folder(command), command, digest)
    if not folder.try_to_lock():
        return add_to_running_job(folder, hosts)
    try:
        if folder.is_finished():
            summary = folder.summary()
            print("This job has already finished.")
            print(summary.describe(folder.shown) if summary else f"The model is in {folder.shown / 'model'}.")
            return 0
        if folder.script_has_changed:
            print(f"Warning: {script} was edited since this job began. The job keeps its budget and its learning rate.")
        cargo = replace(cargo, job=folder.record.job, stage=folder.private / "files")
        print(f"The hosts get {len(files):,} file(s) of this folder, {size / 1e6:,.1f} MB.", flush=True)
        names = sorted(path.name for path in root.glob("[!._]*") if not folder.path.is_relative_to(path))
        if names := project.left_behind(root, files, names):
            listing = textwrap.shorten(", ".join(names), 200, placeholder=" ...")
            print(printable(f"They do not get {listing}. If the script reads one of these, add it with --include."))
        project.set_aside(root, files, cargo.requirements, cargo.stage)
        return asyncio.run(Job(Script(command, arguments.islands), center, folder, cargo).run(hosts))
    except ExchangeError as error:
        folder.note_failure(printable(str(error)))
        raise
    finally:
        folder.release()


def main() -> int:
    arguments = parse_arguments(sys.argv[1:])
    code = exit_code(lambda: launch(arguments), lambda error: print_error(Exception(printable(str(error)))))
    if code == 128 + signal.SIGINT:  # a shell leaves its loop only if the command dies of the signal
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return code


if __name__ == "__main__":
    sys.exit(main())
