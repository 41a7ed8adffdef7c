import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fsl_fast._utils.devices import choose_precision
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.methods import METHODS
from fsl_fast.methods.models import build_model
from fsl_fast.methods.proto import Proto
from fsl_fast.training.graph import graphed
from fsl_fast.training.recipes import OPTIMIZERS, Recipe, halving, one_cycle
from fsl_fast.training.step import Step
from tests.library.parts import noise_images

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A zero-shot step needs metadata, which these images lack.
VARIANTS = [name for name in METHODS if name not in ("zeroshot", "patches", "segment")] + [
    "matching fce",
    "proto fce_joint",
    "proto separate_encoders",
]
RECIPE = Recipe(way=4, shot=2, query=2, episodes=8, lr=0.001)


def make_step(method="proto", device="cpu", backend="auto", backbone=None, rank=0, **settings):
    images = noise_images([5, 8, 6, 4, 9, 7]).to(torch.device(device))
    name, *options = method.split() if isinstance(method, str) else [method]
    model = build_model(name, images, backbone=backbone, way=RECIPE.way, options=dict.fromkeys(options, True))
    model.backend = backend
    return Step(model, images, replace(RECIPE, **settings), group=ProcessGroup(rank), precision="float32")


def losses(advance, count):
    return [advance().item() for _ in range(count)]


def smooth_network(dropout=0.0):
    with seeded_torch(0, torch.device("cpu")):
        return nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(256, 8, bias=False), nn.BatchNorm1d(8))


class OnlyMeta(TorchDispatchMode):
    """The meta device refuses a host sync by itself, but lets some CPU tensors through."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        numbers = [repr(value) for value in tree_leaves((args, kwargs)) if isinstance(value, int | float)]
        self.calls.append((function, numbers))
        # The fused update has no meta kernel. It works in place, so its arguments are all that there is to check.
        result = None if function is torch.ops.aten._fused_adamw_.tensor_lr else function(*args, **(kwargs or {}))
        for value in tree_leaves((args, kwargs, result)):
            assert not isinstance(value, torch.Tensor) or value.is_meta, f"{function} has a tensor on {value.device}"
        return result


@pytest.fixture
def fused_on_meta(monkeypatch):
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda parameter: None)


@pytest.mark.parametrize("method", VARIANTS)
def test_a_step_never_touches_the_host_and_repeats_its_calls(method, fused_on_meta):
    step, calls = make_step(method, "meta", "reference"), []
    for _ in range(3):
        with OnlyMeta() as mode:
            assert step().shape == ()
        calls.append(mode.calls)
    assert calls[1] == calls[2]  # a Python number that moved between steps would be frozen by a graph
    assert all(weight.grad is not None for weight in step.model.parameters())


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda loss: loss * loss.item(), "meta"), (lambda loss: loss * torch.ones(()), "has a tensor on cpu")],
)
def test_that_check_catches_a_sync_and_a_stray_tensor(fault, message, fused_on_meta):
    class Faulty(Proto):
        def loss(self, episodes):
            return fault(super().loss(episodes))

    step = make_step(Faulty, "meta", "reference")
    with pytest.raises((RuntimeError, AssertionError), match=message), OnlyMeta():
        step()


@pytest.mark.parametrize("backend", ["triton", "blocked"])
@pytest.mark.parametrize("method", ["proto", "matching", "nca", "matching fce", "proto fce_joint"])
def test_training_on_each_backend_gives_the_references_losses(method, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    # Max-pooling, ReLU and Adam each turn a rounding error into a jump; a smooth network under SGD does not.
    ours, reference, still = (
        losses(make_step(method, DEVICE, name, smooth_network(), optimizer="sgd", lr=lr), 4)
        for name, lr in ((backend, 0.01), ("reference", 0.01), ("reference", 0.0))
    )
    assert ours == pytest.approx(reference, rel=1e-4)
    assert still != pytest.approx(reference, rel=1e-2)


def test_the_step_number_and_rank_alone_decide_episode_and_augmentation():
    expected = losses(make_step(lr=0.0), 4)
    late = make_step(lr=0.0)
    late.number.fill_(2)
    assert losses(late, 2) == expected[2:]
    assert len({*expected, *losses(make_step(lr=0.0, rank=1), 4)}) == 8


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_optimizer_follows_the_rate_in_its_tensor(optimizer):
    step = make_step(optimizer=optimizer)
    weight = next(step.model.parameters())
    for number, moves in ((3, True), (RECIPE.episodes, False)):
        before = weight.detach().clone()
        step.number.fill_(number)
        step()
        assert torch.equal(weight, before) != moves


def test_schedules():
    rates = one_cycle(torch.arange(1000), 1000)
    assert rates.max() > 0.99 and 0 < rates[0] < 0.01 and 0 < rates[-1] < 0.01
    assert halving(torch.tensor([0, 1999, 2000, 4000]), 20_000).tolist() == [1, 1, 0.5, 0.25]


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_steps_that_are_rolled_back_change_nothing(optimizer, steps_before):
    results = []
    for rehearsed in (0, 3):
        with seeded_torch(0, torch.device("cpu")):
            step = make_step("matching", backbone=smooth_network(dropout=0.5), optimizer=optimizer)
            losses(step, steps_before)
            with step.rolled_back():
                losses(step, rehearsed)
            results.append((losses(step, 3), step.model.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("native", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_bfloat16_is_chosen_only_where_it_is_native(monkeypatch, native, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": True, "avx512_bf16": native})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0) if native else (7, 5))
    assert choose_precision("auto", torch.device("cpu")) == choose_precision("auto", torch.device("cuda")) == expected


@needs_gpu
@pytest.mark.filterwarnings("error:.*captur")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("method", VARIANTS)
def test_replays_draw_new_episodes_and_follow_the_eager_loss(method, optimizer):
    eager, captured = (make_step(method, "cuda", optimizer=optimizer, lr=1e-4) for _ in range(2))
    replay = graphed(captured)
    assert replay is not captured and captured.number.item() == 0
    seen = []
    for _ in range(RECIPE.episodes):
        seen.append(replay().item())
        assert seen[-1] == pytest.approx(eager().item(), rel=0.03)
        assert captured.lr.item() == eager.lr.item()
    assert len(set(seen)) == captured.number.item() == RECIPE.episodes


@needs_gpu
def test_a_step_that_cannot_be_captured_warns_and_runs():
    class Syncing(Proto):
        def loss(self, episodes):
            return super().loss(episodes) + 0 * episodes.images.sum().item()

    step, stream = make_step(Syncing, "cuda", backbone=smooth_network(dropout=0.5)), torch.cuda.current_stream()
    with pytest.warns(UserWarning, match="cannot be captured"):
        advance = graphed(step)
    assert advance is step and step.number.item() == 0 and torch.cuda.current_stream() == stream
    assert all(loss > 0 for loss in losses(advance, 2))
