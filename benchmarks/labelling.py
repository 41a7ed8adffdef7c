"""Simulates labelling on real sets with uneven classes: what `suggest` picks, beside photos at random."""

import argparse
import json
import warnings
from pathlib import Path

import torch
from photo_sets import add_arguments, embedded_sets, print_table, shuffled_classes, subset

from fsl_cli.process import tune_process
from fsl_fast import FewShotClassifier
from fsl_fast.store.feature_set import FeatureSet

BATCH, BUDGET, RAREST = 10, 50, 0.1  # the smallest class's share of the largest
MEASURES = ("errors on the unlabelled photos", "errors on a test set of equal classes", "classes found")
PICKS = ("random", "suggest")


def pool_and_test_set(examples: FeatureSet, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows to label, whose classes are uneven, and those of the test set: a quarter of each class."""
    classes = shuffled_classes(examples, seed)
    tested = len(classes[0]) // 4
    pool = []
    for rank, rows in enumerate(classes):
        share = RAREST ** (rank / (len(classes) - 1))
        size = round((len(rows) - tested) * share)
        pool.append(rows[tested : tested + size])
    test = torch.cat([rows[:tested] for rows in classes])
    return torch.cat(pool).sort().values, test


def simulate(examples: FeatureSet, picks: str, seed: int) -> list[list[float]]:
    """Return the `MEASURES` after each batch of labels."""
    pool, test = pool_and_test_set(examples, seed)
    at_random = pool[torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed))].tolist()
    model = FewShotClassifier(seed=seed)
    labelled: list[int] = []
    curve = []
    while len(labelled) < BUDGET:
        if picks == "random":
            labelled = at_random[: len(labelled) + BATCH]
        else:
            support = subset(examples, labelled) if labelled else None
            suggestions = model.suggest(subset(examples, pool), BATCH, support=support)
            labelled += [int(pool[suggestion["index"]]) for suggestion in suggestions]
        classes_found = examples.labels[labelled].unique()
        unlabelled = sorted(set(at_random) - set(labelled))
        if len(classes_found) > 1:
            fitted = FewShotClassifier().fit(subset(examples, labelled))
            errors = [1 - fitted.score(subset(examples, rows)) for rows in (unlabelled, test)]
        else:
            errors = [float((examples.labels[rows] != classes_found).double().mean()) for rows in (unlabelled, test)]
        curve.append([*errors, len(classes_found) / len(examples.classes)])
    return curve


def plot(curves: torch.Tensor, path: Path) -> None:
    """Draw curves of shape `[picks, batches, measures]`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, title, own in zip(figure.subplots(1, 3), MEASURES, curves.unbind(2), strict=True):
        for name, curve, colour in zip(PICKS, own, ("#7a8494", "#2563d9"), strict=True):
            axes.plot(range(BATCH, BUDGET + 1, BATCH), 100 * curve, "o-", color=colour, label=name)
        axes.set(
            title=title.capitalize(),
            xlabel="labels",
            ylabel="%",
            ylim=(0, None),
            xticks=range(BATCH, BUDGET + 1, BATCH),
        )
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--plot", type=Path, help="write the curves, as the mean over the sets")
    options = parser.parse_args()
    tune_process()
    warnings.filterwarnings("ignore", "The probabilities are a guess")
    seeds = range(100, 100 + options.draws)
    results = {
        name: torch.tensor([[simulate(examples, picks, seed) for seed in seeds] for picks in PICKS]).mean(1)
        for name, examples in embedded_sets(options)
    }
    results["mean"] = torch.stack(list(results.values())).mean(0)
    columns = [
        (f"{MEASURES[0]}, {BUDGET} labels", -1, 0),
        (f"{MEASURES[1]}", -1, 1),
        (f"{MEASURES[2]}, {2 * BATCH} labels", 1, 2),
    ]
    rows = [
        [name, *(" / ".join(f"{100 * x:.1f}" for x in curves[:, batch, measure]) for _, batch, measure in columns)]
        for name, curves in results.items()
    ]
    print_table([" / ".join(PICKS), *(title for title, *_ in columns)], rows)
    if options.plot:
        plot(results["mean"], options.plot)
    if options.json:
        curves = {
            name: dict(zip(PICKS, x.double().round(decimals=4).tolist(), strict=True)) for name, x in results.items()
        }
        options.json.write_text(
            json.dumps({"draws": options.draws, "batch": BATCH, "measures": MEASURES, "curves": curves})
        )


if __name__ == "__main__":
    main()
