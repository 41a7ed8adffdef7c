"""Accuracy of `predict` on real sets, with all classes at once. Every method gets the same draws of examples."""

import argparse
import json
import warnings
from statistics import mean

import torch
from photo_sets import add_arguments, embedded_sets, print_table, shuffled_classes, split_by_shot, subset

from fsl_cli.process import tune_process
from fsl_fast import FewShotClassifier
from fsl_fast.evaluation.metrics import Reliability
from fsl_fast.store.feature_set import FeatureSet


def measure(examples: FeatureSet, method: str, shot: int, draws: int) -> dict[str, float]:
    """Return a method's accuracy and calibration error. It may end in `+names`, which alone decide at no shots."""
    assert examples.encoder is not None
    names = [str(label) for label in examples.classes] if method.endswith("+names") else None
    method = method.removesuffix("+names")
    confidences, verdicts = [], []
    for seed in range(draws if shot else 1):
        support_rows, test_rows = split_by_shot(shuffled_classes(examples, seed), shot)
        if shot:
            model = FewShotClassifier(method=method).fit(subset(examples, support_rows), classes=names)
        else:
            model = FewShotClassifier(method=method, backbone=examples.encoder.backbone).fit(classes=names)
        test = subset(examples, test_rows)
        confidence, best = torch.from_numpy(model.predict_proba(test)).max(1)
        confidences.append(confidence.float())
        verdicts.append(best == test.labels)
    confidence = torch.cat(confidences)
    is_right = torch.cat(verdicts)
    return {
        "accuracy": float(is_right.double().mean()),
        "calibration_error": Reliability.of(confidence, is_right).error,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--method", nargs="+", default=["whitened", "lda"], help="such as lda, or lda+names")
    parser.add_argument("--shot", nargs="+", type=int, default=[1, 5, 20])
    options = parser.parse_args()
    tune_process()
    warnings.filterwarnings("ignore", "The probabilities are a guess")
    sets = dict(embedded_sets(options))
    results = [
        {
            "shot": shot,
            "method": method,
            "sets": {name: measure(x, method, shot, options.draws) for name, x in sets.items()},
        }
        for shot in options.shot
        for method in options.method
        if shot or method.endswith("+names")
    ]
    rows = []
    for result in results:
        first = next(other for other in results if other["shot"] == result["shot"])
        own, theirs = ([x["accuracy"] for x in each["sets"].values()] for each in (result, first))
        fewer = f"{1 - (1 - mean(own)) / (1 - mean(theirs)):.0%}" if result is not first and mean(theirs) < 1 else ""
        error = mean(x["calibration_error"] for x in result["sets"].values())
        rows.append(
            [str(result["shot"]), f"`{result['method']}`", *(f"{100 * x:.1f}" for x in (*own, mean(own), error)), fewer]
        )
    print_table(["shots", "method", *sets, "mean", "calibration error", "fewer errors"], rows)
    if options.json:
        settings = {key: getattr(options, key) for key in ("precision", "images", "draws")}
        encoder = next(iter(sets.values())).encoder
        assert encoder is not None
        options.json.write_text(json.dumps({"encoder": encoder.name, **settings, "results": results}))


if __name__ == "__main__":
    main()
