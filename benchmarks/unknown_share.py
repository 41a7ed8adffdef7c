"""The share of known and of unknown queries that `--unknown` turns away, over random 5-way 5-shot support sets."""

import argparse
from pathlib import Path

import numpy as np

from fsl_fast import EpisodeSampler, FewShotClassifier

WAY, SHOT, QUERY, SHARES = 5, 5, 15, (0.05, 0.1, 0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("embeddings", type=Path, help="what 'fslfast embed' wrote, of ten classes or more")
    parser.add_argument("--split", default="all")
    parser.add_argument("--episodes", type=int, default=1000)
    options = parser.parse_args()
    sampler = EpisodeSampler(options.embeddings, 2 * WAY, SHOT, QUERY, split=options.split)
    turned_away = []
    for rows in (sampler.sample(number).images[0] for number in range(options.episodes)):
        model = FewShotClassifier().fit(rows[:WAY, :SHOT].flatten(0, 1), np.repeat(range(WAY), SHOT))
        answers = [model.set_params(unknown=share).predict(rows[:, SHOT:].flatten(0, 1)) for share in SHARES]
        turned_away.append(np.equal(answers, None).reshape(len(SHARES), 2, -1).mean(2))
    for share, (known, unknown) in zip(SHARES, np.mean(turned_away, 0), strict=True):
        print(f"--unknown {share}: turns away {known:.1%} of known queries, and {unknown:.1%} of unknown ones")


if __name__ == "__main__":
    main()
