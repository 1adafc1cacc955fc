"""Four workers behind one slow link. The job must end on exactly its budget, and only a dead worker may be lost."""

import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.faults.padded import outcome, read_log, worker_arguments
from benchmarks.lab import HUB, Lab, wait_until
from easgd.protocol.security import Address, Keys
from easgd.status import ask

WORKERS, BATCH = 4, 64
CENTER, PROXY = "127.0.0.1:29600", f"{HUB}:29601"


@dataclass(frozen=True)
class Scenario:
    width: int
    batches: int
    megabits_down: float | None
    megabits_up: float | None
    round_trip_seconds: float


SCENARIOS = {
    "500,000 weights": Scenario(686, 256, 1, 1, 0.3),
    "5M weights": Scenario(2215, 128, 20, 2, 0.3),
}


def start(lab: Lab, scenario: Scenario) -> tuple[subprocess.Popen[bytes], list[subprocess.Popen[bytes]]]:
    (token := lab.folder / "token").write_text("a benchmark's, in a network of its own")
    host, env = lab.host(), {"EASGD_TOKEN_FILE": str(token)}
    host.shape(scenario.megabits_down, scenario.megabits_up)
    center = lab.python("center", "easgd.center", "--listen", CENTER, "--dir", lab.folder / "center", env=env)
    lab.python("proxy", "benchmarks.delay", PROXY, CENTER, scenario.round_trip_seconds)
    job = [
        f"task.width={scenario.width}",
        f"task.rows={BATCH * scenario.batches}",
        f"train.batch_size={BATCH}",
        "eval.every_epochs=0.5",
    ]
    command = [*host.prefix, sys.executable, "-m", "easgd.train"]
    return center, [
        lab.start(f"w{slot}", *command, *worker_arguments(lab.folder, slot, PROXY, *job), env=env)
        for slot in range(WORKERS)
    ]


def run_to_the_end(folder: Path, scenario: Scenario) -> dict[str, Any]:
    with Lab(folder) as lab:
        (center, workers), began = start(lab, scenario), time.monotonic()
        codes = [process.wait(1800) for process in (*workers, center)]
    return {"seconds": time.monotonic() - began, "exit_codes": codes, **outcome(folder, BATCH * scenario.batches)}


def seconds_to_notice_a_death(folder: Path, scenario: Scenario) -> dict[str, Any]:
    with Lab(folder) as lab:
        _, workers = start(lab, replace(scenario, batches=10_000))
        wait_until(lambda: all(len(read_log(folder / f"steps-{slot}")) > 8 for slot in range(WORKERS)), "training", 600)
        keys = Keys.find(folder / "token")

        def lost() -> list[str]:
            return [row["id"] for row in ask(Address.parse(CENTER), keys, 10)["workers"] if row["state"] == "lost"]

        workers[0].kill()
        killed_at, found = time.monotonic(), wait_until(lost, "the loss")
        return {"seconds": time.monotonic() - killed_at, "killed": "w0", "lost": found}


def run(folder: Path) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for number, (name, scenario) in enumerate(SCENARIOS.items()):
        free = replace(scenario, megabits_down=None, megabits_up=None, round_trip_seconds=0.0)
        figures[name] = asdict(scenario) | run_to_the_end(folder / f"slow-{number}", scenario)
        figures[name]["test_loss_on_a_free_link"] = run_to_the_end(folder / f"free-{number}", free)["test_loss"]
    return figures | {"a_dead_worker": seconds_to_notice_a_death(folder / "death", SCENARIOS["500,000 weights"])}
