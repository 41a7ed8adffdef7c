"""`fslfast eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fsl_cli.options import Backend, BackendName, Device, Json, Seed
from fsl_cli.process import tune_process

if TYPE_CHECKING:
    from fsl_fast.evaluation import Evaluation


def evaluate(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that 'fslfast train' wrote.")],
    data: Annotated[str | None, Option(help="omniglot or glyphs.", show_default="the run's")] = None,
    split: Annotated[str, Option(help="test, val, train, trainval or all.")] = "test",
    way: Annotated[int | None, Option(help="Classes in an episode.", show_default="5")] = None,
    shot: Annotated[int, Option(help="Support images a class.")] = 1,
    query: Annotated[int | None, Option(help="Queries a class.", show_default="15, or as many as there are")] = None,
    episodes: Annotated[int, Option(help="How many episodes to score.")] = 1000,
    method: Annotated[
        str | None, Option(help="Put this head on the run's encoder: proto or matching.", show_default="the run's")
    ] = None,
    metric: Annotated[str | None, Option(help="sqeuclidean, cosine or dot.", show_default="the head's")] = None,
    rotations: Annotated[
        bool | None, Option(help="Add quarter turns as further classes.", show_default="on for drawings")
    ] = None,
    seed: Seed = 0,
    device: Device = "auto",
    backend: Backend = BackendName.auto,
    as_json: Json = False,
) -> None:
    """Measure a run's few-shot accuracy, with its 95% interval."""
    import fsl_fast

    tune_process()
    options: dict[str, Any] = {} if metric is None else {"metric": metric}
    result = fsl_fast.evaluate(
        fsl_fast.load_run(run, device=device),
        data,
        split=split,
        way=way,
        shot=shot,
        query=query,
        episodes=episodes,
        method=method,
        rotations=rotations,
        seed=seed,
        backend=backend.value,
        **options,
    )
    print(json.dumps(asdict(result)) if as_json else describe(result))


def describe(result: "Evaluation") -> str:
    dataset = "glyphs (generated, not Omniglot)" if result.dataset == "glyphs" else result.dataset
    return (
        f"{result.way}-way {result.shot}-shot accuracy on {dataset}, {result.split} split: "
        f"{result.accuracy:.2%} ± {result.ci95:.2%}\n"
        f"  {result.episodes:,} episodes, {result.query} queries a class, seed {result.seed}; "
        f"{result.method} on {result.backbone} at {result.image_size} px, "
        f"trained on {result.training_dataset} ({result.trained_on} split)"
    )
