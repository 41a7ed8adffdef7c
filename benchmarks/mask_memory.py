"""The peak memory of `fslfast predict` with a segmenter, on two JPEG photos of 100 megapixels.

One is a mosaic that goes in tiles, and the other an enlargement that goes whole. It runs on Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

from PIL import Image

EXAMPLES = 5
EXAMPLE_SIZE = (3000, 1500)
COLUMNS, ROWS = 4, 6  # of the mosaic, which is then 108 megapixels


def write_photos(source: Path, folder: Path) -> None:
    images, masks = sorted((source / "images").iterdir()), sorted((source / "masks").iterdir())
    for name in ("images", "masks", "new"):
        (folder / name).mkdir()
    for image, mask in zip(images[:EXAMPLES], masks[:EXAMPLES], strict=True):
        Image.open(image).resize(EXAMPLE_SIZE).save(folder / "images" / f"{image.stem}.jpg")
        Image.open(mask).resize(EXAMPLE_SIZE, Image.Resampling.NEAREST).save(folder / "masks" / f"{image.stem}.png")
    width, height = EXAMPLE_SIZE
    mosaic = Image.new("RGB", (COLUMNS * width, ROWS * height))
    for image, (column, row) in zip(images[EXAMPLES:], product(range(COLUMNS), range(ROWS)), strict=False):
        mosaic.paste(Image.open(image).resize(EXAMPLE_SIZE), (column * width, row * height))
    mosaic.save(folder / "new" / "mosaic.jpg")
    Image.open(images[EXAMPLES]).resize((14_200, 7100)).save(folder / "new" / "enlarged.jpg")


def peak_bytes(command: str, folder: Path) -> int:
    """Run a command of fslfast, and return its peak resident size."""
    process = subprocess.Popen([sys.executable, "-m", "fsl_cli", *command.split()], cwd=folder, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Error: fslfast {command} failed.")
    return 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    leaves = Path(os.environ.get("FSLFAST_DATA", ".")) / "marked" / "leaves"
    parser.add_argument("set", type=Path, nargs="?", default=leaves, help="a folder with images/ and masks/")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_photos(options.set, folder)
        peak_bytes("fit images --masks masks --out found.fsl", folder)
        peak = peak_bytes("predict new --classifier found.fsl --out found.csv --maps maps --report found.html", folder)
    print(json.dumps({"peak_gb": peak / 1e9}))


if __name__ == "__main__":
    main()
