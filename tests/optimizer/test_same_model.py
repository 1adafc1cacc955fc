"""Workers and saved states are matched by name, and whatever is not the same model is refused or named."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import easgd
from easgd.core.constants import fingerprint_of
from support.centers import Center
from support.devices import local_center
from support.models import flat, heard_warnings, mlp, take_steps
from support.processes import run_ranks

VALUES = {"near": 1.0, "far": 100.0}
ORDERS = ["near", "far"], ["far", "near"]


def twins(order):
    """Two tensors of one shape, whose gradients differ."""
    model = nn.ParameterDict([(name, torch.full((300,), VALUES[name])) for name in order])
    model.register_buffer(f"{order[0]}_ids", torch.full((3,), int(VALUES[order[0]])))
    model.register_buffer(f"{order[1]}_ids", torch.full((3,), int(VALUES[order[1]])))
    return model


def descend(model, optimizer, steps):
    for _ in range(steps):
        for name, parameter in model.items():
            parameter.grad = (parameter.detach() - 2 * VALUES[name]) / 100
        optimizer.step()


def center_of(model, optimizer):
    with optimizer.use_center():
        return {name: round(tensor[0].item(), 3) for name, tensor in model.state_dict().items()}


def in_order(rank, orders):
    model = twins(orders[rank])
    optimizer = easgd.EASGD(model.parameters(), 1.0, 2, model=model, fragments=3)
    descend(model, optimizer, 6)
    optimizer.finish()
    return center_of(model, optimizer)


def in_both_orders(rank):
    return in_order(rank, ORDERS), in_order(rank, ORDERS[:1] * 2)


def test_ranks_match_tensors_by_name():
    assert all(mixed == same for mixed, same in run_ranks(2, in_both_orders))


def test_a_centers_workers_match_tensors_by_name_and_see_its_weights_before_their_first_step(tmp_path, caplog):
    address, models = Center(tmp_path).address, [twins(order) for order in ORDERS]
    first, second = (
        easgd.EASGD(m.parameters(), 1.0, 2, model=m, server=address, worker_id=n)
        for m, n in zip(models, "ab", strict=True)
    )
    assert center_of(models[1], second)["far"] == 100  # the center is empty, and stays so
    descend(models[0], first, 6)
    first.finish()
    trained = center_of(models[0], first)
    assert center_of(models[1], second) == trained and trained["far"] > 100 == models[1]["far"][0]
    second.finish()
    assert center_of(models[1], second) == trained
    assert "b takes the center's weights in place of its own. The job was seeded by a 0:00:" in caplog.text


@pytest.mark.parametrize("rule", ["elastic", "delayed"])
def test_a_state_loads_by_name_with_the_local_optimizers_state_too(rule):
    def build(order):
        model = twins(order)
        return model, easgd.ElasticOptimizer(
            torch.optim.Adam(model.parameters(), 0.1), tau=3, rule=rule, fragments=3, model=model
        )

    (model, optimizer), (other, resumed) = map(build, ORDERS)
    descend(model, optimizer, 7)
    other.load_state_dict(model.state_dict()), resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    descend(model, optimizer, 7), descend(other, resumed, 7)
    assert all(torch.equal(model[name], other[name]) for name in VALUES)


def test_a_state_whose_names_have_changed_loads_by_position_with_a_warning(caplog):
    model, renamed = mlp(), nn.ModuleDict({"body": mlp(seed=1)})
    optimizer, resumed = (easgd.EASGD(m.parameters(), 0.1, 2, model=m) for m in (model, renamed))
    take_steps(model, optimizer, 5)
    resumed.load_state_dict(optimizer.state_dict())
    assert torch.equal(flat(resumed.center()), flat(optimizer.center()))
    assert caplog.text.count("such as '0.weight' for 'body.0.weight'") == 1


def with_constants(seed=0, activation=nn.Tanh, ids=(2, 0, 1), dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8).requires_grad_(False).to(dtype), activation(), nn.Linear(8, 2))
    model.register_buffer("permutation", torch.tensor(ids), persistent=False)
    return model


def join(server, model, **settings):
    optimizer = easgd.EASGD(model.parameters(), 0.1, 2, model=model, server=server, **{"rule": "delayed"} | settings)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("build", "settings", "difference"),
    [
        (lambda: with_constants(seed=1), {}, r"'0\.weight' \(and 1 more\) differs between this worker and the job"),
        (lambda: with_constants(ids=(0, 1, 2)), {}, "'permutation.* differs"),
        (lambda: with_constants(activation=nn.ReLU), {}, "'1' is a ReLU in this worker but a Tanh in the job"),
        (lambda: nn.ModuleDict({"critic": with_constants()}), {}, r"'critic\.2\.weight' .* is in this worker but not"),
        (with_constants, {"rule": "elastic"}, "rule is elastic in this worker but delayed in the job"),
        (with_constants, {"center_momentum": 0.9}, "center_momentum is 0.9 in this worker but 0 in the job"),
    ],
)
def test_a_center_refuses_another_model_or_rule_by_name(build, settings, difference):
    with local_center() as server:
        join(server, with_constants()).finish()
        with pytest.raises(easgd.ExchangeError, match=difference):
            join(server, build(), **settings)
        join(server, torch.compile(with_constants(dtype=torch.bfloat16), backend="eager")).finish()


def test_a_resumed_worker_whose_frozen_weights_have_changed_is_let_in_with_a_warning(caplog):
    with local_center() as server:
        state, teacher = join(server, with_constants()).state_dict(), with_constants(seed=1)
        resumed = easgd.EASGD(teacher.parameters(), 0.1, 2, model=teacher, server=server, rule="delayed")
        resumed.load_state_dict(state)
        resumed.finish()
    assert "'0.weight' (and 1 more) differs" in caplog.text


@given(shape=st.lists(st.integers(1, 70), min_size=1, max_size=3), seed=st.integers(0, 99), exponent=st.integers(-3, 2))
def test_a_fingerprint_passes_over_precision_and_strides_but_not_over_other_values(shape, seed, exponent):
    generator = torch.Generator().manual_seed(seed)
    tensor, other = (torch.randn([3, *shape], generator=generator) * 10.0**exponent for _ in range(2))
    own = fingerprint_of(tensor)
    for same in (tensor.double(), tensor.bfloat16(), tensor.transpose(0, 1).contiguous().transpose(0, 1)):
        assert own.matches(fingerprint_of(same))
    assert not any(own.matches(fingerprint_of(changed)) for changed in (other, tensor.roll(1, 0), tensor + other / 100))


def constants_by_rank(rank):
    model = with_constants(seed=rank, ids=((2, 0, 1), (0, 1, 2))[rank])
    optimizer = easgd.EASGD(model.parameters(), 0.1, 2, model=model)
    shared = model.permutation.tolist(), model[0].weight.clone()
    model[0].bias.add_(rank)  # as a load after the optimizer was built would
    with pytest.raises(ValueError, match=r"'0\.bias' differs between rank 0 and rank 1"):
        optimizer.step()
    return shared


def test_ranks_share_their_constants_of_every_type_and_refuse_those_that_then_differ():
    (ids, weight), (same_ids, same_weight) = run_ranks(2, constants_by_rank)
    assert ids == same_ids == [2, 0, 1] and torch.equal(weight, same_weight)


class Centering(nn.Module):
    """Its buffers learn: one is replaced at every step, and one is written past autograd's notice."""

    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(1))
        self.register_buffer("codes", torch.zeros(1))

    def forward(self, x):
        self.running_mean = 0.9 * self.running_mean + 0.1 * x.mean(0)
        self.codes.data.lerp_(x.mean(0), 0.1)
        return x - self.running_mean


def learning_buffers(rank):
    results, warnings, state = [], heard_warnings(), None
    for buffers in ((), ["*.codes"]):
        model = nn.Sequential(Centering(), nn.Linear(1, 1))
        optimizer = easgd.EASGD(model.parameters(), 0.001, 2, model=model, buffers=buffers)
        if state:  # the warning's advice is followed on a resume
            model.load_state_dict(state[0]), optimizer.load_state_dict(state[1])
        for _ in range(150):
            optimizer.zero_grad()
            model(torch.full((2, 1), 2.0 + 6 * rank)).square().mean().backward()
            optimizer.step()
        optimizer.finish()
        state, own = (copy.deepcopy(model.state_dict()), optimizer.state_dict()), model[0].running_mean.clone()
        with optimizer.use_center():
            results.append((round(model[0].running_mean.item(), 1), round(model[0].codes.item(), 1), [*warnings]))
            model(torch.full((2, 1), 99.0))
        assert torch.equal(model[0].running_mean, own)
        warnings.clear()
    return results


def test_a_replaced_statistic_is_averaged_and_a_buffer_that_learns_is_named_or_averaged():
    for rank, ((mean, codes, warnings), averaged) in enumerate(run_ranks(2, learning_buffers)):
        assert (mean, codes) == (5, 2 + 6 * rank) and sum(
            "do not travel" in w and "'0.codes'" in w for w in warnings
        ) == 1
        assert averaged == (5, 5, [])


def gan_and_teacher(rank):
    """The critic has an optimizer of its own, and is frozen while the generator steps."""
    warnings, model = (
        heard_warnings(),
        nn.ModuleDict({name: mlp(seed) for seed, name in enumerate(("g", "d", "teacher"))}),
    )
    model.teacher.requires_grad_(False)
    optimizers = {name: easgd.EASGD(model[name].parameters(), 0.1, 2, model=model) for name in "dg"}
    for step in range(5):
        for name, other in ("dg", "gd"):
            model[name].requires_grad_(True), model[other].requires_grad_(False)
            take_steps(model[name], optimizers[name], range(step, step + 1), rank)
        model.teacher[2].bias.lerp_(model.g[2].bias.detach(), 0.5)
    optimizers["d"].finish(), optimizers["g"].finish()
    return {warning.partition("own: ")[2].partition(". To")[0] for warning in warnings if "differs" not in warning}


def test_a_gan_is_not_refused_and_a_frozen_teacher_that_moves_is_named():
    assert run_ranks(2, gan_and_teacher) == [{"'teacher.2.bias'"}] * 2


def test_a_backbone_outside_the_optimizer_is_compared_and_so_is_a_frozen_one_before_a_step(tmp_path, caplog):
    def head_of(seed):
        model = mlp(seed)
        return easgd.EASGD(model[2].parameters(), 0.1, 2, model=model, server=center.address)

    center = Center(tmp_path / "heads")
    head_of(0).finish(), head_of(1).finish()
    assert "'0.weight' (and 1 more) differs" in caplog.text
    center, other = Center(tmp_path / "frozen"), with_constants(seed=1)
    join(center.address, with_constants()).finish()
    with pytest.raises(easgd.ExchangeError, match=r"'0\.weight'.* differs"):
        easgd.EASGD(other.parameters(), 0.1, 2, model=other, server=center.address).center()


def test_twin_networks_at_one_center_and_a_center_that_moves_on_after_finish_are_warned_of(tmp_path, caplog):
    address, wrapped = Center(tmp_path).address, mlp()
    wrapped[0] = checkpoint_wrapper(wrapped[0])
    first, same = join(address, mlp()), join(address, wrapped)
    assert "second model" not in caplog.text
    twin = join(address, mlp(seed=1))
    assert "A second model in this process has joined" in caplog.text
    first.finish(), same.finish(), twin.finish(), twin.center()
    assert "as it was at finish()" not in caplog.text
    first.center()
    assert "as it was at finish(). 2 other worker(s)" in caplog.text


def resize(model):
    model[2].bias.data = torch.zeros(3)


def replace(model):
    model[2].bias = nn.Parameter(torch.zeros(2))


@pytest.mark.parametrize(("change", "message"), [(resize, "cannot be resized"), (replace, "was replaced")])
def test_a_parameter_that_is_resized_or_replaced_is_named(change, message):
    model = mlp()
    optimizer = easgd.ElasticOptimizer(torch.optim.Adam(model.parameters()), tau=3, model=model)
    take_steps(model, optimizer, 4)
    change(model)
    with pytest.raises(ValueError, match=rf"'2\.bias'.*{message}"):
        for _ in range(3):
            optimizer.step()


def test_use_center_is_the_center_inside_an_autocast_block():
    model, x = nn.Linear(4, 1), torch.ones(4)
    optimizer = easgd.EASGD(model.parameters(), 1.0, 100, model=model)
    center = model(x).item()
    model.bias.grad = torch.tensor([-10.0])
    optimizer.step()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        values = [model(x).item()]
        with optimizer.use_center():
            values.append(model(x).item())
        values.append(model(x).item())
    assert values == pytest.approx([center + 10, center, center + 10], abs=0.1)


@pytest.mark.parametrize("through_a_server", [False, True])
def test_the_center_can_be_used_and_the_run_finished_in_inference_mode(through_a_server, caplog):
    with local_center() as server:
        model = mlp()
        optimizer = easgd.EASGD(model.parameters(), 0.1, 2, fragments=2, server=server if through_a_server else None)
        take_steps(model, optimizer, 1)
        with torch.inference_mode(), optimizer.use_center():
            pass
        take_steps(model, optimizer, 5)
        with torch.inference_mode():
            optimizer.finish()
    assert optimizer.stats().exchanges == 4 and not caplog.text


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("local", [torch.optim.Adam, torch.optim.SGD])
def test_a_distributed_checkpoint_holds_the_center_and_saving_it_changes_nothing(tmp_path, local):
    def build(seed=0):
        model = mlp(seed)
        options = {"tau": 4, "rule": "delayed", "fragments": 2, "model": model}
        return model, easgd.ElasticOptimizer(local(model.parameters(), 0.05), **options)

    def state_of(pair):
        pair[1].zero_grad()
        return dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))

    saved, resumed, plain = build(), build(seed=1), build()
    take_steps(*saved, 7), take_steps(*plain, 7)
    dcp.save(state_of(saved), checkpoint_id=tmp_path)
    dcp.load(state := state_of(resumed), checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    for pair in (saved, resumed, plain):
        take_steps(*pair, range(7, 15))
        assert torch.equal(flat(pair[1].center()), flat(saved[1].center()))
    assert "elastic" not in resumed[1].param_groups[0]


def test_the_modes_of_a_schedule_free_optimizer_are_reached_and_others_have_none():
    class TwoModes(torch.optim.SGD):
        def train(self):
            self.mode = "train"

        def eval(self):
            self.mode = "eval"

    optimizer = easgd.ElasticOptimizer(local := TwoModes(mlp().parameters(), 0.1), tau=2)
    assert [switch() or local.mode for switch in (optimizer.train, optimizer.eval)] == ["train", "eval"]
    assert not hasattr(easgd.EASGD(mlp().parameters(), 0.1, 2), "eval")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sign", [1, -1])
def test_pulls_below_a_16_bit_weights_last_place_add_up(dtype, sign):
    """Worker and center move by the same amounts, so they meet half-way."""
    gap = 32 * torch.finfo(dtype).eps
    weight = nn.Parameter(torch.full((300,), sign * 1.0, dtype=dtype))
    optimizer = easgd.EASGD([weight], lr=0.0, tau=1, alpha=0.9 / 64)
    optimizer.step()
    weight.detach().add_(sign * gap)
    for _ in range(400):
        optimizer.step()
    last_places_off = (sign * optimizer.center()[0] - 1 - gap / 2) / torch.finfo(dtype).eps
    assert last_places_off.mean().abs() < 1 and last_places_off.abs().max() < 2.5  # 16 without the dither
