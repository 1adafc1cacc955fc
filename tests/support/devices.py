"""One small training run on any device, so that the CPU, the pretend GPU and a real one can be compared."""

import itertools
from contextlib import contextmanager

import torch
from torch import nn

import easgd
from easgd.exchange.client.connector import DriverConnector, new_worker_id
from easgd.exchange.client.driver import ThreadDriver
from easgd.protocol.links import LocalLink
from easgd.server.members import Limits
from easgd.server.service import Service
from support.models import flat
from support.processes import scratch_folder

RULES = {
    "paper": {"momentum": 0.5},
    "delayed": {"rule": "delayed", "delay": 2, "center_momentum": 0.5},
}
SETTINGS = {
    f"{rule}-{wire}-{fragments}-{'offload' if offload else 'resident'}": RULES[rule]
    | {"wire": wire, "fragments": fragments, "offload": offload}
    for rule, wire, fragments, offload in itertools.product(RULES, (None, "bf16", "int8"), (1, 3), (False, True))
}


@contextmanager
def local_center():
    """The real center and client, with no socket between them. Gives what `server=` takes."""
    service = Service(scratch_folder(), Limits(), snapshot_seconds=3600)

    class Connector:
        def share_weights(self, *_):
            pass

        look = share_weights

        def open(self, context, offer):
            driver = ThreadDriver(LocalLink(service.answer), LocalLink(service.answer), new_worker_id(), 60)
            return DriverConnector(driver).open(context, offer)

    try:
        yield Connector()
    finally:
        service.close()


def train_on(device, rank, settings, steps=9, bad_step=None, before_first_step=lambda: None):
    """With an evaluation on the way, and over an all-reduce also a resume. Returns the weights and the center."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 24), nn.BatchNorm1d(24)).double().to(device)
    optimizer = easgd.EASGD(model.parameters(), 0.05, 3, model=model, **settings)
    batches = torch.randn(steps, 8, 20, dtype=torch.float64, generator=torch.Generator().manual_seed(rank)).to(device)
    before_first_step()
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        (model(batch).sin().sum() * (torch.nan if step == bad_step else 0.1)).backward()
        optimizer.step()
        if step == 3:
            with optimizer.use_center():
                model(batch)
            state = optimizer.state_dict()
            if "server" not in settings:
                optimizer.load_state_dict(state)
                before_first_step()
    optimizer.finish()
    return flat([*model.state_dict().values(), *optimizer.center()])
