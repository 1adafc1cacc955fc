"""The center's status as Prometheus metrics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from easgd.protocol.security import Address
from easgd.util.errors import UsageError

# By the status's key: the metric's name and its help. A name that ends in _total is a counter.
CENTER = {
    "live_workers": ("live_workers", "Workers that are heard from and make progress"),
    "parameters": ("parameters", "Values in the center"),
    "exchanges": ("exchanges_total", "Exchanges by all workers"),
    "throughput_over_fastest": ("throughput_over_fastest_ratio", "All workers' rows a second over the fastest one's"),
    "step_length": ("step_length_ratio", "The center's step, as a multiple of a plain average's"),
    "gain": ("gain_ratio", "By how much the adaptive rule lengthens the workers' steps"),
    "uptime_seconds": ("uptime_seconds", "Since this center started"),
}
JOB = {
    "progress": ("job_progress_ratio", "The share of the budget that has been trained"),
    "epoch": ("job_epoch", "Passes over the data so far"),
    "steps": ("job_steps_total", "Steps by all workers"),
    "samples": ("job_samples_total", "Rows trained on"),
    "samples_per_second": ("job_samples_per_second", "By all workers, over the last minute"),
    "seconds_left": ("job_remaining_seconds", "At the present rate"),
}
WORKER = {
    "ranks": ("worker_ranks", "More than one in an island"),
    "steps_per_second": ("worker_steps_per_second", "While it trains"),
    "share": ("worker_work_ratio", "Its share of the rows trained since this center started"),
    "period_seconds": ("worker_period_seconds", "Between its last two exchanges"),
    "link_bytes_per_second": ("worker_link_bytes_per_second", "Of its fastest recent transfer"),
    "waiting": ("worker_waiting_ratio", "The share of the last minute in which it waited for its link or for data"),
    "exchanges": ("worker_exchanges_total", "Its exchanges"),
    "staleness": ("worker_staleness", "Exchanges by others between its last fetch and its last update"),
    "distance": ("worker_distance", "From the center, at its last exchange"),
    "resets": ("worker_resets_total", "Times that it had to restart from the center"),
    "seconds_since_heard": ("worker_silent_seconds", "Since the center last heard from it"),
}

Samples = list[tuple[dict[str, str], float | None]]


class StatusCollector(Collector):
    def __init__(self, describe: Callable[[], dict[str, Any]]) -> None:
        self._describe = describe

    def collect(self) -> Iterator[Metric]:
        status = self._describe()
        for key, about in CENTER.items():
            yield _family(*about, [({}, status[key])])
        yield _family("snapshot_failing", "1 if the last snapshot failed", [({}, bool(status["snapshot_error"]))])
        if job := status["job"]:
            for key, about in JOB.items():
                yield _family(*about, [({}, job[key])])
            yield _family("job_status", "1 for the job's status", [({"status": job["status"]}, 1)])
            best: Samples = [({"metric": name}, value) for name, value in job["best"].items() if "/" not in name]
            yield _family("job_best", "The best center's figures on validation", best)
        workers = status["workers"]
        for key, about in WORKER.items():
            yield _family(*about, [({"worker": worker["id"]}, worker[key]) for worker in workers])
        states: Samples = [({"worker": worker["id"], "state": worker["state"]}, 1) for worker in workers]
        yield _family("worker_state", "1 for each worker's state", states)


def _family(name: str, meaning: str, samples: Samples) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(f"easgd_{name}", meaning)
    for labels, value in samples:
        if value is not None:
            family.add_sample(f"easgd_{name}", labels, float(value))
    return family


@contextmanager
def serving_metrics(listen: Address, describe: Callable[[], dict[str, Any]]) -> Iterator[Address]:
    (registry := CollectorRegistry()).register(StatusCollector(describe))
    try:
        server, _ = start_http_server(listen.port, listen.resolve().host, registry)
    except OSError as error:
        raise UsageError(f"cannot serve metrics on {listen}: {error.strerror or error}") from None
    try:
        yield Address(listen.host, server.server_port)
    finally:
        server.shutdown()
        server.server_close()
