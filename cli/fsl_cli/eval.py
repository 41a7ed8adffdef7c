"""`fslfast eval`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from fsl_cli import options
from fsl_cli.options import Backend, BackendName, Device, Json, Seed
from fsl_cli.process import tune_process

if TYPE_CHECKING:
    from fsl_fast.evaluation import Evaluation

TUNING = "Fine-tuning"


def evaluate(
    run: Annotated[Path | None, Argument(metavar="[RUN]", help="A folder that 'fslfast train' wrote.")] = None,
    data: Annotated[str | None, Option(help=options.DATA_HELP, show_default="the run's")] = None,
    backbone: Annotated[
        str | None, Option(help="With no run: pixels, torchvision:NAME, timm:NAME or hf:REPO, as it is.")
    ] = None,
    image_size: Annotated[int | None, Option(help="With no run: an image's side in pixels.")] = None,
    metadata: Annotated[Path | None, Option(help="zeroshot: the classes' vectors.", show_default="the run's")] = None,
    split: Annotated[str, Option(help="test, val, train, trainval or all.")] = "test",
    way: Annotated[int | None, Option(help="Classes in an episode.", show_default="5")] = None,
    shot: Annotated[int | None, Option(help="Support images a class.", show_default="1")] = None,
    query: Annotated[int | None, Option(help="Queries a class.", show_default="15, or as many as there are")] = None,
    episodes: Annotated[int | None, Option(help="How many to score.", show_default="1,000; 200 if fine-tuned")] = None,
    rotations: Annotated[
        bool | None, Option(help="Add quarter turns as further classes.", show_default="on for Omniglot")
    ] = None,
    save_episodes: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write each episode's accuracy, for paired comparisons.")
    ] = None,
    method: Annotated[
        str | None,
        Option(help="Put this head on the encoder: proto, matching, knn or baseline.", show_default="the run's"),
    ] = None,
    metric: options.Metric = None,
    prototypes: options.Prototypes = None,
    k: options.Neighbours = None,
    head: options.Head = None,
    finetune: Annotated[
        bool, Option("--finetune", help="Train a copy on each episode's support set.", rich_help_panel=TUNING)
    ] = False,
    finetune_steps: Annotated[int | None, Option(help="Its steps.", show_default="10", rich_help_panel=TUNING)] = None,
    finetune_lr: Annotated[
        float | None, Option(help="Its rate.", show_default="0.0001", rich_help_panel=TUNING)
    ] = None,
    seed: Seed = 0,
    device: Device = "auto",
    backend: Backend = BackendName.auto,
    as_json: Json = False,
) -> None:
    """Measure the few-shot accuracy of a run, or of an encoder as it is, with its 95% interval."""
    if save_episodes and save_episodes.exists():
        raise BadParameter(f"{save_episodes} exists. Name a new file.", param_hint="--save-episodes")
    import fsl_fast
    from fsl_fast.files import write_atomically

    tune_process()
    result = fsl_fast.evaluate(
        fsl_fast.load_run(run, device=device) if run else None,
        data,
        backbone=backbone,
        split=split,
        way=way,
        shot=shot,
        query=query,
        episodes=episodes,
        rotations=rotations,
        image_size=image_size,
        metadata=metadata,
        method=method,
        finetune=finetune,
        finetune_steps=finetune_steps,
        finetune_lr=finetune_lr,
        seed=seed,
        device=device,
        backend=backend.value,
        **options.given(metric=metric, prototypes=prototypes, k=k, head=head),
    )
    print(json.dumps(result.as_json()) if as_json else describe(result))
    if save_episodes:
        lines = [f"{number},{accuracy!r}\n" for number, accuracy in enumerate(result.accuracies)]
        write_atomically(save_episodes, "".join(["episode,accuracy\n", *lines]).encode())


def describe(result: "Evaluation") -> str:
    dataset = "glyphs (generated, not Omniglot)" if result.dataset == "glyphs" else result.dataset
    details = [name if value is True else f"{name} {value}" for name, value in result.options.items()]
    details += ["fine-tuned"] * result.finetune
    head = result.method + (f" ({', '.join(details)})" if details else "")
    encoder = result.backbone + (f" at {result.image_size} px" if result.image_size else "")
    training = f"trained on {result.training_dataset} ({result.trained_on} split)" if result.trained_on else "no run"
    return (
        f"{result.way}-way {result.shot}-shot accuracy on {dataset}, {result.split} split: "
        f"{result.accuracy:.2%} ± {result.ci95:.2%}\n"
        f"  {result.episodes:,} episodes, {result.query} queries a class, seed {result.seed}; "
        f"{head} on {encoder}, {training}"
    )
