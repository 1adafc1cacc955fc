"""Everything that works on a stock optimizer works on these."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

import easgd
from support.models import backward, flat, mlp, take_steps

BUILDERS = {
    "eamsgd": lambda model, **more: easgd.EASGD(model.parameters(), 0.05, 3, momentum=0.9, model=model, **more),
    "fused-sgd": lambda model: easgd.ElasticOptimizer(
        torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, fused=True), tau=3, model=model
    ),
    "adam": lambda model: easgd.ElasticOptimizer(torch.optim.Adam(model.parameters(), 0.05), tau=3, model=model),
}
each_optimizer = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)


def through_a_file(state):
    stream = io.BytesIO()
    torch.save(state, stream)
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=True)


def everything(model, optimizer):
    return flat([*model.parameters(), *optimizer.center()])


def test_tau_counts_steps_and_not_parameter_groups():
    parameters = [nn.Parameter(torch.ones(2)) for _ in range(3)]
    optimizer = easgd.EASGD([{"params": [parameter]} for parameter in parameters], lr=0.1, tau=4)
    centers = []
    for _ in range(12):
        for parameter in parameters:
            parameter.grad = torch.ones(2)
        optimizer.step()
        centers.append(flat(optimizer.center())[0].item())
    assert optimizer.stats().exchanges == 3
    assert [step for step in range(1, 12) if centers[step] != centers[step - 1]] == [4, 8]


def test_parameters_keep_their_memory_and_stay_leaves():
    model = nn.ModuleList([nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), nn.LSTM(4, 4)])
    optimizer = BUILDERS["eamsgd"](model)

    def places():
        return [(p.data_ptr(), p.stride(), p.is_leaf, p.requires_grad) for p in model.parameters()]

    before = places()
    for _ in range(7):
        sum(parameter.square().sum() for parameter in model.parameters()).backward()
        optimizer.step()
        with optimizer.use_center():
            assert places() == before
    optimizer.finish()
    assert places() == before


def test_a_stored_center_or_state_does_not_change():
    model = mlp()
    optimizer = BUILDERS["eamsgd"](model)
    take_steps(model, optimizer, 4)
    stored = [*optimizer.center(), *optimizer.state_dict()["elastic"]["center"].values()]
    then = flat(stored)
    take_steps(model, optimizer, 9)
    assert torch.equal(flat(stored), then)
    assert not torch.equal(flat(optimizer.center() * 2), then)


def test_weights_loaded_before_the_first_step_become_the_center():
    model = mlp()
    optimizer = BUILDERS["eamsgd"](model)
    optimizer.center(), optimizer.load_state_dict(optimizer.state_dict())
    model.load_state_dict(mlp(seed=1).state_dict())
    take_steps(model, optimizer, 1)
    assert torch.equal(flat(optimizer.center()), flat(mlp(seed=1).parameters()))


@each_optimizer
@pytest.mark.parametrize("saved_at", [0, 4, 6])
def test_a_saved_state_resumes_bit_for_bit_and_its_momentum_matters(build, saved_at):
    model = mlp()
    optimizer = build(model)
    take_steps(model, optimizer, saved_at)
    weights, state = through_a_file([model.state_dict(), optimizer.state_dict()])
    take_steps(model, optimizer, range(saved_at, 11))

    def resumed(state):
        other = mlp(seed=5)
        other_optimizer = build(other)
        other_optimizer.load_state_dict(state)
        other.load_state_dict(weights)
        take_steps(other, other_optimizer, range(saved_at, 11))
        return everything(other, other_optimizer)

    assert torch.equal(resumed(state), everything(model, optimizer))
    assert torch.equal(resumed(state | {"state": {}}), everything(model, optimizer)) == (saved_at == 0)


def test_a_stock_optimizers_state_loads():
    model = mlp()
    stock = torch.optim.Adam(model.parameters(), 0.05)
    take_steps(model, stock, 3)
    optimizer = BUILDERS["adam"](model)
    optimizer.load_state_dict(stock.state_dict())
    take_steps(model, optimizer, 1)
    assert optimizer.state[model[0].weight]["step"] == 4


def test_stock_nesterov_momentum_carries_over_to_eamsgd():
    model, twin = mlp(), mlp()
    stock = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, nesterov=True)
    take_steps(model, stock, 5)
    optimizer = easgd.EASGD(twin.parameters(), 0.05, tau=100, momentum=0.9)
    twin.load_state_dict(model.state_dict()), optimizer.load_state_dict(through_a_file(stock.state_dict()))
    take_steps(model, stock, 5), take_steps(twin, optimizer, 5)
    torch.testing.assert_close(flat(twin.parameters()), flat(model.parameters()))


def test_eamsgd_skips_an_overflowed_step_without_reading_the_flag(monkeypatch):
    model, scaler = mlp(), torch.GradScaler("cpu")
    optimizer = BUILDERS["eamsgd"](model)
    take_steps(model, optimizer, 1)
    before = flat([*model.parameters(), optimizer.state[model[0].weight]["lead"]])
    scaler.scale(model(torch.ones(4)).sum() * torch.inf).backward()
    monkeypatch.setattr(torch.Tensor, "item", None)
    scaler.step(optimizer)
    assert torch.equal(flat([*model.parameters(), optimizer.state[model[0].weight]["lead"]]), before)


def test_another_models_state_is_refused_by_name_and_changes_nothing():
    model, other = mlp(), nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 2))
    optimizer, other_optimizer = BUILDERS["adam"](model), BUILDERS["adam"](other)
    take_steps(other, other_optimizer, 1)
    with pytest.raises(ValueError, match=r"'0.weight' has shape \(8, 4\).*\(9, 4\)"):
        optimizer.load_state_dict(other_optimizer.state_dict())
    assert not optimizer.state


@each_optimizer
def test_a_scheduler_changes_the_real_update_also_after_loading(build):
    model = mlp()
    optimizer = build(model)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=1e-6, patience=0)
    optimizer.load_state_dict(optimizer.state_dict())
    scheduler.step(1.0), scheduler.step(2.0)
    before = flat(model.parameters())
    take_steps(model, optimizer, 2)
    assert 0 < (flat(model.parameters()) - before).abs().max() < 1e-6


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # those may be about an earlier test's garbage
def test_one_cycle_drives_a_wrapped_optimizer_as_it_does_a_stock_one():
    def train(wrap):
        model = mlp()
        optimizer = wrap(torch.optim.Adam(model.parameters()))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
        for step in range(10):
            take_steps(model, optimizer, range(step, step + 1))
            scheduler.step()
        return flat(model.parameters())

    assert torch.equal(train(lambda local: easgd.ElasticOptimizer(local, tau=100)), train(lambda local: local))


def test_the_gap_is_taken_from_x_while_a_schedule_changes_the_momentum():
    y = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer = easgd.EASGD([y], lr=0.1, tau=6, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
    x = lead = 0.0
    for _ in range(6):
        group = optimizer.param_groups[0]
        velocity = lead - group["lr"]
        x, lead = x + velocity, group["momentum"] * velocity
        y.grad = torch.ones_like(y)
        optimizer.step()
        scheduler.step()
    optimizer.finish()
    assert optimizer.center()[0].item() == pytest.approx(0.9 * x, abs=1e-12)


@each_optimizer
def test_each_hook_runs_once(build):
    model, calls = mlp(), []
    optimizer = build(model)
    kinds = [f"{what}_{when}" for what in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")]
    for kind in kinds:
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    take_steps(model, optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == kinds


@each_optimizer
def test_a_deep_copy_goes_on_alone_along_the_same_path(build):
    model = mlp()
    optimizer = build(model)
    take_steps(model, optimizer, 4)
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    take_steps(model, optimizer, range(4, 12))
    assert not torch.equal(everything(twin, twin_optimizer), everything(model, optimizer))
    take_steps(twin, twin_optimizer, range(4, 12))
    assert torch.equal(everything(twin, twin_optimizer), everything(model, optimizer))


@each_optimizer
def test_a_closure_gives_the_same_path_and_its_loss(build):
    model, twin = mlp(), mlp()
    optimizer, twin_optimizer = build(model), build(twin)
    take_steps(model, optimizer, 8)
    losses = [twin_optimizer.step(lambda step=step: backward(twin, step)) for step in range(8)]
    assert torch.equal(everything(twin, twin_optimizer), everything(model, optimizer))
    assert losses[-1] < losses[0]


def test_lbfgs_calls_its_closure_as_often_as_it_likes():
    model = mlp()
    optimizer = easgd.ElasticOptimizer(torch.optim.LBFGS(model.parameters(), max_iter=5), tau=2, alpha=0.1)
    losses = [optimizer.step(lambda: backward(model, 0)) for _ in range(4)]
    assert losses[-1] < losses[0] / 2 and optimizer.stats().exchanges == 2


@each_optimizer
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_gradient_scaler_leaves_the_path_alone(build, unscale_first):
    model, twin, scaler = mlp(), mlp(), torch.GradScaler("cpu", init_scale=1024)
    optimizer, twin_optimizer = build(model), build(twin)
    take_steps(model, optimizer, 7)
    scaler.scale(torch.ones(()))
    for step in range(7):
        backward(twin, step)
        for parameter in twin.parameters():
            parameter.grad *= 1024
        if unscale_first:
            scaler.unscale_(twin_optimizer)
        scaler.step(twin_optimizer)
        scaler.update()
    torch.testing.assert_close(everything(twin, twin_optimizer), everything(model, optimizer))


def test_a_compiled_model_has_plain_keys_and_is_not_compiled_again():
    graphs = []
    model = torch.compile(mlp(), backend=lambda graph, _: graphs.append(graph) or graph)
    optimizer = BUILDERS["eamsgd"](model)
    take_steps(model, optimizer, 8)
    with optimizer.use_center():
        backward(model, 0)
    assert len(graphs) == 1
    assert list(optimizer.state_dict()["elastic"]["center"]) == list(mlp().state_dict())


def test_after_finish_the_center_stays_and_a_step_is_refused():
    model = mlp()
    optimizer = BUILDERS["eamsgd"](model)
    take_steps(model, optimizer, 5)
    optimizer.finish()
    center = flat(optimizer.center())
    optimizer.finish()
    model.requires_grad_(False)
    with optimizer.use_center():
        assert torch.equal(flat(model.parameters()), center)
    assert torch.equal(flat(optimizer.state_dict()["elastic"]["center"].values()), center)
    with pytest.raises(RuntimeError, match="after finish"):
        optimizer.step()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tau": 0}, "tau=0"),
        ({"tau": 2.5}, "tau=2.5"),
        ({"alpha": 1.0}, "alpha=1 .*unstable.*below 1"),
        ({"alpha": -0.1}, "alpha=-0.1"),
        ({"beta": float("nan")}, "beta=nan"),
        ({"wire": "fp8"}, "wire='fp8'"),
        ({"lr": -1}, "lr=-1"),
        ({"momentum": 1.0}, "momentum=1.0"),
        ({"timeout": 0}, "timeout=0"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        easgd.EASGD(mlp().parameters(), **{"lr": 0.1, "tau": 2, **settings})


def test_forgetting_the_process_group_under_torchrun_is_warned_of(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="init_process_group"):
        easgd.EASGD(mlp().parameters(), 0.1, 2)


def test_the_commands_that_only_talk_start_without_torch():
    script = "import sys, easgd.status, easgd.control, easgd.launch.__main__; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_the_library_needs_only_torch():
    script = """
import sys
for name in ("numpy", "hydra", "omegaconf", "tensorboard", "zmq", "msgspec", "tqdm", "safetensors", "tokenizers"):
    sys.modules[name] = None
import easgd
assert "torch" not in sys.modules
import torch
x = torch.ones(1, requires_grad=True)
optimizer = easgd.EASGD([x], 0.5, 2)
x.sum().backward(), optimizer.step(), optimizer.finish()
print(f"{optimizer.center()[0].item():.2f}")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == "0.55", result.stderr
