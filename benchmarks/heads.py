"""Each head beside easyfsl's or scikit-learn's: first their probabilities on the same episodes, and then their time.

    python benchmarks/heads.py FEATURES [--episodes 1000] [--peer-episodes 100]

FEATURES is what `fslfast embed` wrote. It needs the `peers` extra, and fails if any probability is off by over 1e-3.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import easyfsl_peer as peer
import torch
from easyfsl import methods as easyfsl
from easyfsl.modules import MultiHeadAttention
from sklearn.linear_model import LogisticRegression, Ridge
from torch import Tensor, nn
from torch.nn import functional

from fsl_cli.process import tune_process
from fsl_fast.bench.machine import describe_machine
from fsl_fast.datasets.episodes import EpisodeSampler
from fsl_fast.evaluation.setup import EvaluationSetup
from fsl_fast.methods import build_method
from fsl_fast.methods.base import Method

WAY, QUERY, CHECKED, TOLERANCE, ROUNDS = 5, 15, 50, 1e-3, 3
UNIT = {"feature_normalization": 2, "use_softmax": True}


class PublishedPTMAP(easyfsl.PTMAP):
    """With the features of the paper's code. easyfsl normalises before the power, and does not centre."""

    def compute_features(self, images: Tensor) -> Tensor:
        rows = functional.normalize(images.sign() * images.abs() ** self.power_factor)
        return functional.normalize(rows - rows.mean(0))


class CentredSimpleShot(easyfsl.SimpleShot):
    def process_support_set(self, support_images: Tensor, support_labels: Tensor) -> None:
        self.feature_centering = support_images.mean(0)
        super().process_support_set(support_images, support_labels)


class PlainMatching(easyfsl.MatchingNetworks):
    """Without its context. It has no scale, and leaves the query's length to serve as one."""

    def __init__(self, ours: Any) -> None:
        super().__init__(feature_dimension=ours.info.width)
        self.scale = ours.scale().item()

    def compute_features(self, images: Tensor) -> Tensor:
        return self.scale * functional.normalize(images)

    def encode_support_features(self, support_features: Tensor) -> Tensor:
        return support_features

    def encode_query_features(self, query_features: Tensor) -> Tensor:
        return query_features


def feat_like(ours: Any) -> easyfsl.FEAT:
    attention = MultiHeadAttention(1, *[ours.info.width] * 3)
    for layer, weight in zip(
        (attention.w_qs, attention.w_ks, attention.w_vs), ours.project.weight.chunk(3), strict=True
    ):
        layer.weight.data = weight.data
    attention.fc, attention.layer_norm = ours.output, ours.norm
    return easyfsl.FEAT(attention_module=attention)


def relation_like(ours: Any) -> easyfsl.RelationNetworks:
    ours.compare[-1].weight.data *= 100  # or random weights would give every class a fifth
    layers = nn.Sequential(ours.pairs, ours.compare)
    return easyfsl.RelationNetworks(
        nn.Unflatten(1, ours.shape), feature_dimension=ours.shape[0], relation_module=layers
    )


@dataclass(frozen=True)
class Pair:
    method: str
    theirs: Callable[[Method], Any]  # given ours, for its weights
    options: dict[str, Any] = field(default_factory=dict)  # that make ours compute the same
    as_logits: Callable[[Tensor], Tensor] = torch.log

    def build(self, subject: EvaluationSetup) -> tuple[Method, Any]:
        torch.manual_seed(0)
        ours = build_method(self.method, subject.network.backbone, subject.info, self.options).eval()
        return ours, self.theirs(ours).eval()


def _squared(scores: Tensor) -> Tensor:
    return -scores.square()  # the papers' distance is squared, and easyfsl's is not


PAIRS = [
    Pair("proto", lambda _: easyfsl.PrototypicalNetworks(feature_normalization=2), {"normalise": True}, _squared),
    Pair("matching", PlainMatching, as_logits=lambda scores: scores),
    Pair("simpleshot", lambda _: CentredSimpleShot(**UNIT), as_logits=lambda scores: 10 * scores.log()),
    Pair("bdcspn", lambda _: easyfsl.BDCSPN(**UNIT), as_logits=lambda scores: 10 * scores.log()),
    Pair("feat", feat_like, as_logits=_squared),
    Pair("relation", relation_like, as_logits=lambda scores: scores),
    Pair("laplacianshot", lambda _: easyfsl.LaplacianShot(**UNIT)),
    Pair("baseline++", lambda _: easyfsl.Finetune(fine_tuning_steps=50, fine_tuning_lr=1e-3, temperature=10.0, **UNIT)),
    Pair("tim", lambda _: easyfsl.TIM(fine_tuning_lr=1e-3, **UNIT)),
    Pair(
        "transductive-finetune",
        lambda _: easyfsl.TransductiveFinetuning(**UNIT),
        {"metric": "euclidean", "lr": 5e-5, "scale": 1.0, "centre": False},
    ),
    Pair("ptmap", lambda _: PublishedPTMAP()),
]


def by_scikit_learn(name: str, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
    support, query = (functional.normalize(rows.double()).numpy() for rows in (support, query))
    if name == "logistic":
        return torch.tensor(
            LogisticRegression(C=10, tol=1e-10, max_iter=10_000).fit(support, labels).predict_proba(query)
        )
    return torch.tensor(10 * Ridge(alpha=1).fit(support, functional.one_hot(labels)).predict(query)).softmax(1)


def largest_gap(subject: EvaluationSetup, ours: Method, shot: int, theirs: Callable[..., Tensor]) -> float:
    episodes = EpisodeSampler(subject.images, WAY, shot, QUERY).sample(range(CHECKED))
    with torch.no_grad():
        others = torch.stack([theirs(*task[:3]) for task in peer.ready_tasks(episodes)])
        return (ours.classify(episodes).exp() - others).abs().max().item()


def by_easyfsl(pair: Pair, theirs: Any, *task: Tensor) -> Tensor:
    return pair.as_logits(peer.scores(theirs, task, torch.device("cpu"))).softmax(1)


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def timed(subject: EvaluationSetup, pair: Pair, shot: int, episodes: int, peer_episodes: int) -> dict[str, float]:
    """Milliseconds an episode. easyfsl runs as its tutorials do, and again on episodes that lie ready."""
    (method, theirs), sampler = pair.build(subject), EpisodeSampler(subject.images, WAY, shot, QUERY)
    loader = peer.loader(peer.stored_features(subject.images, subject.images.images), sampler, peer_episodes)
    ready = peer.ready_tasks(sampler.sample(range(peer_episodes)))
    calls = {
        "fslfast": (lambda: subject.test(method, episodes, way=WAY, shot=shot, query=QUERY), episodes),
        "easyfsl": (peer.evaluator(theirs, loader, subject.device), peer_episodes),
        "easyfsl, no loader": (peer.evaluator(theirs, ready, subject.device), peer_episodes),
    }
    rounds = [{name: 1000 * seconds(call) / count for name, (call, count) in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(one[name] for one in rounds) for name in calls}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("features", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--episodes", type=int, default=1000, help="to time; 0 only checks")
    parser.add_argument("--peer-episodes", type=int, default=100)
    options = parser.parse_args()
    tune_process()
    subject, rows = EvaluationSetup(None, options.features, split=options.split, device="cpu"), []
    for shot in (1, 5):
        for name in ("logistic", "ridge"):
            gap = largest_gap(subject, subject.method(name, {}), shot, partial(by_scikit_learn, name))
            rows.append({"method": name, "shot": shot, "peer": "scikit-learn", "largest_gap": gap})
        for pair in PAIRS:
            ours, theirs = pair.build(subject)
            gap = largest_gap(subject, ours, shot, partial(by_easyfsl, pair, theirs))
            rows.append({"method": pair.method, "shot": shot, "peer": "easyfsl", "largest_gap": gap})
            if options.episodes:
                rows[-1]["ms_an_episode"] = timed(subject, pair, shot, options.episodes, options.peer_episodes)
    print(json.dumps(describe_machine(subject.device) | {"width": subject.info.width, "rows": rows}))
    sys.exit(any(not row["largest_gap"] <= TOLERANCE for row in rows))


if __name__ == "__main__":
    main()
