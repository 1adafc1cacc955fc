"""EASGD_SERVER stands in for an address that the script does not give."""

import pytest
import torch

import easgd
from easgd.cli.settings import load
from easgd.util.errors import UsageError


def test_the_trainer_dials_it_unless_the_command_names_another(monkeypatch):
    monkeypatch.setenv("EASGD_SERVER", "127.0.0.1:1")
    monkeypatch.setenv("EASGD_WORKER_ID", "attic")
    exchange = load(["+experiment=quadratic"])[0].exchange
    assert (exchange.kind, exchange.address, exchange.worker_id) == ("server", "127.0.0.1:1", "attic")
    assert load(["+experiment=quadratic", "exchange.address=127.0.0.1:2"])[0].exchange.address == "127.0.0.1:2"
    with pytest.raises(UsageError, match="EASGD_SERVER"):
        load(["+experiment=quadratic", "exchange=allreduce"])


def test_an_optimizer_reads_it_unless_it_is_given_a_server(monkeypatch):
    monkeypatch.setenv("EASGD_SERVER", "no port")
    local = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    with pytest.raises(UsageError, match="'no port' must be HOST:PORT"):
        easgd.ElasticOptimizer(local, tau=4)
    easgd.ElasticOptimizer(local, tau=4, server="127.0.0.1:1")
