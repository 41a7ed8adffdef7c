"""The rows of each table, with the figures that the papers give for them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Shape = tuple[int, int]  # way and shot
DRAWING_SHAPES: tuple[Shape, ...] = ((5, 1), (5, 5), (20, 1), (20, 5))
PHOTO_SHAPES = DRAWING_SHAPES[:2]
Figures = tuple[float | None, ...]  # accuracy in %, in the order of the shapes


@dataclass(frozen=True)
class Training:
    """How the model of a row is trained."""

    method: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # what the row is about
    on_drawings: Mapping[str, Any] = field(default_factory=dict)  # settings that replace the fast recipe's on drawings
    on_photos: Mapping[str, Any] = field(default_factory=dict)  # the same for photos
    init: "Training | None" = None  # whose encoder it starts from
    recipe: str | None = None  # if the row is about one


@dataclass(frozen=True)
class Row:
    """One row of a table: a training, a way to test it, and the published figures on each data set."""

    name: str
    training: Training | None
    omniglot: Figures = ()
    mini_imagenet: Figures = ()
    test: Mapping[str, Any] = field(default_factory=dict)  # keywords of `evaluate`
    only_drawings: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    rows: tuple[Row, ...]


TUNED = {"finetune": True}
EPISODIC = {"way": 60, "query": 3, "episodes": 2500}
PHOTO_EPISODES = {"way": 20, "shot": 3, "query": 3, "episodes": 2000, "lr": 0.003}
BASELINE = Training("baseline")
SIAMESE = Training("siamese")
MANN = Training("mann")
MATCHING = Training("matching", on_drawings=EPISODIC, on_photos=PHOTO_EPISODES)
FCE = Training("matching", {"fce": True}, on_drawings=EPISODIC, on_photos=PHOTO_EPISODES)
PROTO = Training("proto", on_drawings={"way": 100, "query": 2, "episodes": 3300, "lr": 0.01}, on_photos=PHOTO_EPISODES)
META_BASELINE = Training(
    "proto", {"metric": "cosine"}, on_drawings=EPISODIC | {"episodes": 500, "lr": 0.001}, init=BASELINE
)
PIXELS = {"backbone": "pixels", "method": "matching"}
NEAREST_PIXELS = {"backbone": "pixels", "method": "knn", "k": 1}
SOFTMAX = {"head": "softmax"}


def _ablation(method: str, **settings: Any) -> Training:
    return Training(method, {"way": 20, "shot": 1, "query": 5} | settings)


TABLES = {
    "matching": Table(
        "Matching Networks (Vinyals et al., 2016)",
        (
            Row("pixels", None, (41.7, 63.2, 26.7, 42.6), (23.0, 26.6), PIXELS),
            Row("pixels, nearest neighbour", None, (41.7, 63.2, 26.7, 42.6), (23.0, 26.6), NEAREST_PIXELS),
            Row("baseline, cosine", BASELINE, (80.0, 95.0, 69.5, 89.1), (36.6, 46.0)),
            Row("baseline, cosine, fine-tuned", BASELINE, (82.3, 98.4, 70.6, 92.0), (36.2, 52.2), TUNED),
            Row("baseline, softmax", BASELINE, test=SOFTMAX),
            Row("baseline, softmax, fine-tuned", BASELINE, (86.0, 97.6, 72.9, 92.3), (38.4, 51.2), SOFTMAX | TUNED),
            Row("mann", MANN, (82.8, 94.9), only_drawings=True),
            Row("siamese", SIAMESE, (96.7, 98.4, 88.0, 96.5), only_drawings=True),
            Row("siamese, fine-tuned", SIAMESE, (97.3, 98.4, 88.1, 97.0), test=TUNED, only_drawings=True),
            Row("matching", MATCHING, (98.1, 98.9, 93.8, 98.5), (41.2, 56.2)),
            Row("matching, fine-tuned", MATCHING, (97.9, 98.7, 93.5, 98.7), (42.4, 58.0), TUNED),
            Row("matching, FCE", FCE, (), (44.2, 57.0)),
            Row("matching, FCE, fine-tuned", FCE, (), (46.6, 60.0), TUNED),
        ),
    ),
    "proto": Table(
        "Prototypical Networks (Snell, Swersky and Zemel, 2017)",
        (
            Row("matching", MATCHING, (98.1, 98.9, 93.8, 98.5), (41.2, 56.2)),
            Row("proto", PROTO, (98.8, 99.7, 96.0, 98.9), (49.42, 68.20)),
        ),
    ),
    "methods": Table(
        "Later methods",
        (
            Row("relation", Training("relation"), (99.6, 99.8, 97.6, 99.1)),
            Row("maml", Training("maml"), (98.7, 99.9, 95.8, 98.9)),
            Row("maml, first-order", Training("maml", {"first_order": True}), (98.3, 99.2, 89.4, 97.9)),
            Row("maml, ANIL", Training("maml", {"anil": True})),
            Row("feat", Training("feat")),
            Row("ridge (R2-D2)", Training("ridge")),
            Row("baseline++", Training("baseline++")),
            Row("Meta-Baseline", META_BASELINE),
        ),
    ),
    "best": Table(
        "The best recipe, beside Relation Networks (Sung et al., 2018)",
        (Row("nca on resnet9", Training("nca", recipe="best"), (99.6, 99.8, 97.6, 99.1)),),
    ),
    "distance": Table(
        "Ablation: the distance",
        (
            Row("matching, cosine", _ablation("matching", shot=5), (), (None, 55.77)),
            Row("matching, Euclidean", _ablation("matching", shot=5, metric="sqeuclidean"), (), (None, 63.66)),
            Row("proto, cosine", _ablation("proto", shot=5, metric="cosine"), (), (None, 51.48)),
            Row("proto, Euclidean", _ablation("proto", shot=5), (), (None, 68.20)),
        ),
    ),
    "way": Table(
        "Ablation: the training way",
        (
            Row("trained 5-way", _ablation("proto", way=5), (None, None, 92.0)),
            Row("trained 20-way", _ablation("proto"), (None, None, 95.4)),
            Row("trained 60-way", _ablation("proto", way=60), (None, None, 96.0)),
        ),
    ),
    "shot": Table(
        "Ablation: training shot against test shot",
        (Row("trained 1-shot", _ablation("proto")), Row("trained 5-shot", _ablation("proto", shot=5))),
    ),
}
GROUPS = {"ablations": ("distance", "way", "shot"), "all": tuple(TABLES)}
