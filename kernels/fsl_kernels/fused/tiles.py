"""The tile table. Nothing is timed inside a call, since that stalls on each new size and breaks CUDA graph capture."""

import torch

from fsl_kernels import tunings
from fsl_kernels.fused import gpu
from fsl_kernels.fused.gpu import cdiv
from fsl_kernels.fused.shapes import Shape
from fsl_kernels.tunings import Tile, Use

BATCH = 32  # episodes, which fill a GPU even with larger tiles
WORKSPACE = 1 << 23  # float32 values in a launch's temporary results: 32 MB, which fits an H100's L2 cache

ANY = "*"
ATTENTION_GRADIENTS = "attention_gradient light_attention_gradient"
GRADIENTS = f"gradient class_gradient {ATTENTION_GRADIENTS}"

# (kernels, architectures, precision, size, widths, tile): the first row that matches is taken.
TABLE = [
    ("one_mean", ANY, ANY, ANY, ANY, Tile(1, 128, 8, 1)),
    ("means", "hopper", ANY, ANY, ANY, Tile(64, 32, 4, 2)),
    ("means", ANY, ANY, ANY, ANY, Tile(32, 32, 4, 2)),
    (ANY, "turing", ANY, ANY, ANY, Tile(16, 32, 4, 1)),
    ("whole_loss", "blackwell", ANY, ANY, ANY, Tile(64, 32, 8, 1)),
    ("whole_loss", ANY, ANY, ANY, ANY, Tile(128, 32, 8, 1)),
    ("class_scores", ANY, ANY, ANY, "wide", Tile(16, 32, 4, 3)),
    ("class_scores", ANY, ANY, ANY, ANY, Tile(16, 64, 8, 2)),
    ("masked", ANY, ANY, ANY, ANY, Tile(16, 32, 4, 2)),
    # Attention, where it cannot take the other kernels' tiles
    ("light_attention", "hopper", "half", "large", "short wide", Tile(128, 128, 8, 3)),
    ("light_attention_gradient", "hopper", "half", "large", "short", Tile(128, 64, 8, 2)),
    ("light_attention_gradient", "ampere", "half", "large", "short", Tile(128, 32, 8, 2)),
    ("attention_gradient", "hopper", "half", "large", ANY, Tile(128, 16, 8, 2)),
    ("attention light_attention", "ampere blackwell", "half", "large", ANY, Tile(64, 32, 4, 3)),
    ("attention_gradient", "ampere", "half", "large", ANY, Tile(32, 16, 8, 2)),
    (ATTENTION_GRADIENTS, ANY, ANY, "few", ANY, Tile(16, 16, 8, 2, fill=4)),
    ("light_attention_gradient", "hopper", "half", "batch", "short", Tile(64, 16, 4, 2)),
    (ATTENTION_GRADIENTS, ANY, ANY, "episode batch", ANY, Tile(32, 16, 8, 1)),
    # The backward pass, of a loss and of log-probabilities
    ("gradient", "hopper", "half", "large", "short", Tile(128, 64, 8, 3)),
    (GRADIENTS, "hopper", "half", "large", "wide", Tile(128, 16, 8, 2)),
    (GRADIENTS, "hopper", "half", "large", ANY, Tile(128, 32, 8, 2)),
    ("gradient", "hopper", "float32", "large", "wide", Tile(128, 32, 8, 2)),
    (GRADIENTS, "hopper", "float32", "large", ANY, Tile(128, 16, 8, 2)),
    ("gradient", "hopper", "half", "batch", ANY, Tile(64, 32, 4, 2)),
    ("gradient", "hopper", "float32", "batch", ANY, Tile(64, 16, 4, 2)),
    ("gradient", "hopper", "float32", "episode", "wide", Tile(64, 16, 4, 2)),
    ("gradient", ANY, "half", "large", "short", Tile(64, 32, 4, 2)),
    ("class_gradient", "ampere", "half", "large", "long", Tile(32, 32, 8, 2)),
    (GRADIENTS, ANY, "half", "large", ANY, Tile(64, 32, 8, 2)),
    (GRADIENTS, ANY, "float32", "few", "long", Tile(16, 32, 8, 2, fill=4)),
    ("class_gradient", ANY, ANY, "episode batch", ANY, Tile(32, 16, 8, 1)),
    (GRADIENTS, ANY, ANY, ANY, ANY, Tile(32, 32, 8, 2)),
    # The forward pass
    (ANY, ANY, "half", "few", ANY, Tile(16, 64, 4, 3, fill=4)),
    (ANY, ANY, "float32", "few", ANY, Tile(16, 32, 4, 2, fill=4)),
    ("nearest", "hopper", ANY, "large", "short", Tile(64, 64, 4, 3, fill=1)),
    ("quick_loss nearest_one", "hopper", "half", "large", ANY, Tile(128, 128, 8, 3)),
    ("loss dots", "hopper", "half", "large", "wide", Tile(128, 128, 8, 3)),
    (ANY, "hopper", "half", "large", ANY, Tile(128, 64, 8, 3)),
    ("dots", "hopper", "float32", "large", "wide", Tile(128, 128, 8, 2)),
    ("columns", "hopper", "float32", "large", "wide", Tile(128, 32, 8, 2)),
    (ANY, "hopper", "float32", "large", ANY, Tile(128, 64, 8, 2)),
    ("columns", "blackwell", "half", "large", "long", Tile(64, 64, 8, 3)),
    ("columns", ANY, "half", "large", "wide", Tile(64, 64, 8, 3)),
    (ANY, ANY, "half", "large", ANY, Tile(64, 64, 4, 3)),
    ("dots", "hopper", "float32", "episode batch", "wide", Tile(64, 32, 4, 2)),
    ("loss", "hopper", "float32", "episode batch", "wide", Tile(64, 16, 4, 2)),
    (ANY, ANY, "float32", "episode batch", "wide", Tile(16, 32, 4, 3)),
    ("nearest", ANY, "float32", "episode", ANY, Tile(16, 32, 4, 2)),
    (ANY, "hopper", ANY, "batch", ANY, Tile(64, 32, 4, 2)),
    (ANY, ANY, "half", ANY, ANY, Tile(32, 32, 4, 3)),
    (ANY, ANY, ANY, ANY, ANY, Tile(32, 32, 4, 2)),
]


def choose(kernel: str, shape: Shape) -> Tile:
    """Return the tile that tuning has found for this GPU, or else the table's."""
    use = use_of(kernel, shape)
    return tunings.of(shape.device).tiles.get(use) or from_table(use, architecture(shape.device))


def attention_name(shape: Shape) -> str:
    """Name attention's kernel for the table. A few bfloat16 values need far fewer registers than any others."""
    is_light = shape.label_dtype == torch.bfloat16 and shape.classes <= shape.value_step
    return "light_attention" if is_light else "attention"


def use_of(kernel: str, shape: Shape) -> Use:
    width = "wide"
    if shape.is_narrow:
        width = "short" if shape.width <= 64 else "long"
    size = shape.size_class
    if size == "episode" and shape.episodes >= BATCH:
        size = "batch"
    return Use(kernel, "float32" if shape.dot_dtype == torch.float32 else "half", size, width)


def from_table(use: Use, own_architecture: str) -> Tile:
    key = (use.kernel, own_architecture, use.precision, use.size, use.width)
    for *row, tile in TABLE:
        if all(choices == ANY or wanted in choices.split() for choices, wanted in zip(row, key, strict=True)):
            return tile
    raise AssertionError("the table's last row matches everything")


def architecture(device: torch.device) -> str:
    """Name the family whose tiles suit this GPU.

    A program has 64 KB of shared memory on Turing, and at least 99 KB since Ampere. Only the data centres' Hopper and
    Blackwell have other instructions for their tensor cores, so the desktop's Blackwell counts as Ampere.
    """
    capability = gpu.describe(device).capability
    if capability < 80:
        return "turing"
    return {9: "hopper", 10: "blackwell", 11: "blackwell"}.get(capability // 10, "ampere")


def split(steps: int, programs: int, tile: Tile, device: torch.device, min_steps: int = 1) -> tuple[int, int]:
    """Cut a loop of `steps` until `programs` of them fill the GPU, and return the parts and the steps in each."""
    multiprocessors = gpu.describe(device).multiprocessors
    min_splits = tile.fill * multiprocessors // programs
    counts = range(min_splits, min_splits + 3) if min_splits else [1]
    lengths = [min(max(cdiv(steps, count), min_steps), steps) for count in counts]
    # Programs run in waves, and a last wave that is almost empty takes as long as a full one.
    steps_each = min(lengths, key=lambda each: cdiv(programs * cdiv(steps, each), multiprocessors) * each)
    return cdiv(steps, steps_each), steps_each
