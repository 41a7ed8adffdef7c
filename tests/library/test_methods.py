import copy

import pytest
import torch
from torch import nn

from fsl_fast import EpisodeSampler, Info, Method, ops
from fsl_fast.encoders.backbones.conv4 import Conv4
from fsl_fast.methods import method_class
from fsl_fast.methods.models import build_model
from tests.library.parts import noise_images

IMAGES = noise_images([6] * 5)


def episodes(shot=2):
    return EpisodeSampler(IMAGES, 4, shot, 3).sample(range(2))


@pytest.mark.parametrize(
    ("shape", "width"), [((1, 28, 28), 64), ((3, 84, 84), 1600), ((5, 7, 20), 320), ((1, 1, 1), 64)]
)
def test_conv4_takes_any_size(shape, width):
    assert Conv4(shape)(torch.rand(2, *shape)).shape == (2, width)


def test_conv4_is_the_papers_network():
    ours, images, layers = Conv4((3, 32, 32)).double(), torch.rand(4, 3, 32, 32, dtype=torch.float64), []
    for block in ours.blocks:
        with_bias = nn.Conv2d(block.convolution.in_channels, 64, 3, padding=1).double()
        with_bias.weight.data = block.convolution.weight.data.contiguous()
        layers += [with_bias, nn.BatchNorm2d(64).double(), nn.ReLU(), nn.MaxPool2d(2)]
    torch.testing.assert_close(ours(images), nn.Sequential(*layers, nn.Flatten())(images))


FIRST_BLOCK_CHANGES = {
    "none": lambda block: None,
    "frozen": lambda block: block.norm.eval(),
    "untracked": lambda block: setattr(block.norm, "track_running_stats", False),
    "no gain": lambda block: setattr(block, "norm", nn.BatchNorm2d(64, affine=False)),
    "bias": lambda block: setattr(block, "convolution", nn.Conv2d(1, 64, 3, padding=1)),
    "reflected": lambda block: setattr(block.convolution, "padding_mode", "reflect"),
    "hooked": lambda block: block.norm.register_forward_hook(lambda module, given, result: 2 * result),
}


@pytest.mark.parametrize("change", FIRST_BLOCK_CHANGES)
def test_folding_the_first_norm_changes_no_value_gradient_or_statistic(change):
    ours, images = Conv4((1, 17, 20)), torch.rand(4, 1, 17, 20, dtype=torch.float64, requires_grad=True)
    nn.init.normal_(ours.blocks[0].norm.weight), nn.init.normal_(ours.blocks[0].norm.bias)
    FIRST_BLOCK_CHANGES[change](ours.blocks[0])
    plain = nn.Sequential(*(layer for block in copy.deepcopy(ours.double()).blocks for layer in block), nn.Flatten())
    upstream = torch.rand(4, 64, dtype=torch.float64)
    if change == "none":
        ours.blocks[0].norm.forward = None  # it must not be called

    def results(network):
        embeddings = network(images)
        return (
            embeddings,
            torch.autograd.grad(embeddings, [images, *network.parameters()], upstream),
            [*network.buffers()],
        )

    torch.testing.assert_close(results(ours), results(plain))


@pytest.mark.parametrize("channels", [1, 3])
def test_conv4_stays_channels_last(channels):
    network = Conv4((channels, 16, 16))
    with torch.autocast("cpu", torch.bfloat16):
        assert network.blocks[0](torch.rand(2, channels, 16, 16)).stride(1) == 1


@pytest.mark.parametrize("metric", ["cosine", "sqeuclidean", "dot"])
@pytest.mark.parametrize("name", ["proto", "matching"])
def test_a_fused_loss_is_the_likelihood_of_its_own_classifier(name, metric):
    model = build_model(name, IMAGES, options={"metric": metric})
    fused, plain = model.loss(episodes()), Method.loss(model, episodes())
    torch.testing.assert_close(fused, plain, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (fused, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


def test_nca_is_each_image_against_all_the_others():
    model, batch = build_model("nca", IMAGES).eval(), episodes()
    embeddings = model.embed(batch.images.flatten(0, 2), "support").view(2, 20, -1).double()
    weights = torch.cdist(embeddings, embeddings).square().neg().exp() * (1 - torch.eye(20))
    same = torch.block_diag(*[torch.ones(5, 5)] * 4)
    expected = -((weights * same).sum(-1) / weights.sum(-1)).log().mean()
    torch.testing.assert_close(model.loss(batch), expected.float())


def test_at_one_shot_proto_is_matching():
    proto, matching = (build_model(name, IMAGES, options={"metric": "cosine"}) for name in ("proto", "matching"))
    torch.testing.assert_close(proto.classify(episodes(shot=1)), matching.classify(episodes(shot=1)))


@pytest.mark.parametrize("name", ["proto", "matching", "nca"])
def test_a_query_does_not_depend_on_the_others(name):
    model, batch = build_model(name, IMAGES).eval(), episodes()
    support, query = model.embed_episodes(batch)
    classifier = model.condition(support, batch.labels, batch.way)
    torch.testing.assert_close(classifier(query[:, 5:6]), classifier(query)[:, 5:6])


@pytest.mark.parametrize(
    ("method", "once"), [("matching", "prepare"), ("baseline", "prepare"), ("proto", "prototypes")]
)
def test_a_fitted_head_goes_over_its_support_set_once(method, once, monkeypatch):
    head = method_class(method)(torch.nn.Identity(), Info(8, 4))
    support, query, labels = torch.randn(1, 30, 8), torch.randn(1, 5, 8), torch.arange(30) % 3 * 2
    expected = head.condition(support, labels, 6)(query)  # with gradients, nothing is kept
    calls, real = [], getattr(ops, once)
    monkeypatch.setattr(ops, once, lambda *given, **options: calls.append(1) or real(*given, **options))
    with torch.inference_mode():
        classify = head.condition(support, labels, 6)
    made = len(calls)
    support.zero_()
    torch.testing.assert_close(found := classify(query.requires_grad_()), expected)
    assert torch.autograd.grad(found[..., 0].sum(), query)[0].any()
    assert len(calls) == made > 0


def test_a_fitted_head_shows_a_label_out_of_range_where_it_cannot_be_checked(monkeypatch):
    monkeypatch.setattr("fsl_kernels.arguments.check_range", lambda *_: None)  # as on a GPU
    head = method_class("proto")(torch.nn.Identity(), Info(8, 4))
    with torch.no_grad():
        assert head.condition(torch.rand(1, 4, 8), torch.tensor([0, 1, 1, 5]), 2)(torch.rand(1, 3, 8)).isnan().all()
