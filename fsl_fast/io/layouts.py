"""Finds the classes in a folder or a zip: class folders, or a published data set's own layout."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import PurePosixPath
from typing import TypeAlias

from fsl_fast._utils.errors import InputError, NoClassesError, listed
from fsl_fast.io.columns import SPLIT_WORDS
from fsl_fast.io.folder_tables import labelled_by_tables
from fsl_fast.io.image_files import ImageFile, is_image_name
from fsl_fast.io.listings import SUFFIXES
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.io.pickles import PICKLE_NAME, read_pickle
from fsl_fast.io.tables import read_text
from fsl_fast.io.trees import Tree

SPLIT_FOLDER = re.compile(rf"({'|'.join(SPLIT_WORDS)})[-_ ]?(images?|imgs?|photos|set|data)", re.IGNORECASE)
REVIEW = "_review"  # where `predict --sort-into` puts the photos that it gives no class
Classes: TypeAlias = dict[tuple[str | None, str], list[ImageFile]]  # by (split or None, class name)


def find_classes(tree: Tree, load_options: LoadOptions = AS_FOUND) -> Classes:
    """Sorted by name, then by split."""
    for layout in (_pickles, _class_lists, _cub, partial(_tables, load_options=load_options), _class_folders):
        if classes := layout(tree):
            tables = [name for name in tree.names if name.lower().endswith(SUFFIXES)]
            if all(SPLIT_FOLDER.fullmatch(x) or (tables and x.lower() in SPLIT_WORDS) for _, x in classes):
                hint = " Give the table in place of the folder, to see why." * bool(tables)
                raise NoClassesError(
                    f"The folders of {tree.root} are splits, and no table beside them has labels.{hint}"
                )
            return dict(sorted(classes.items(), key=lambda item: (item[0][1], item[0][0] or "")))
    if _images(tree) and all(REVIEW in name.split("/") for name in _images(tree)):
        raise NoClassesError(f"Every image of {tree.root} is still in {REVIEW}. Move them into class folders first.")
    archives = [name for name in tree.names if name.lower().endswith((".zip", ".tar", ".tgz", ".gz"))]
    fix = f"Name one zip, or unpack: {listed(archives)}." if archives else "Put each class's images in a folder."
    raise NoClassesError(f"{tree.root} holds no folders of images. {fix}")


def _class_folders(tree: Tree) -> Classes:
    images = [name for name in _images(tree) if not name.startswith(f"{REVIEW}/") and f"/{REVIEW}/" not in name]
    paths = _below_wrappers({name: name.split("/")[:-1] for name in images})
    words = {name: SPLIT_WORDS.get(folders[0].lower()) for name, folders in paths.items()}
    in_splits = {name: folders[1:] for name, folders in paths.items() if words[name] and folders[1:]}
    splits = {words[name] for name in in_splits}
    # Beside other classes, "train" is one of vehicles. Beside a flat "test", it holds the only labelled images.
    if len(splits) > 1 or (splits and all(words.values())):
        paths = in_splits
    if paths and (left_out := [name for name in images if name not in paths]):
        warnings.warn(
            f"Images of {tree.root} that lie in no class's folder are left out: {listed(left_out, 3)}.", stacklevel=2
        )
    return _grouped(tree, ((words[name] if len(splits) > 1 else None, "/".join(paths[name]), name) for name in paths))


def _below_wrappers(paths: dict[str, list[str]]) -> dict[str, list[str]]:
    """Each image's folders, less those that wrap all the classes. An image beside such a folder has no class."""
    while True:
        paths = {name: folders for name, folders in paths.items() if folders}
        if len({folders[0] for folders in paths.values()}) != 1 or max(map(len, paths.values())) == 1:
            return paths
        paths = {name: folders[1:] for name, folders in paths.items()}


def _pickles(tree: Tree) -> Classes:
    """miniImageNet's caches."""
    classes: Classes = {}
    for name in tree.names:
        if match := PICKLE_NAME.search(name):
            for label, images in read_pickle(tree.read(name), tree.describe(name)).items():
                classes[SPLIT_WORDS[match[1]], label] = [
                    ImageFile.in_memory(f"{tree.describe(name)}/{label}/{number}", image)
                    for number, image in enumerate(images)
                ]
    return classes


def _tables(tree: Tree, load_options: LoadOptions) -> Classes:
    if not any(name.lower().endswith(SUFFIXES) for name in tree.names):
        return {}
    with warnings.catch_warnings(action="ignore"):
        by_folder = _class_folders(tree)
    names = {label for _, label in by_folder if not (SPLIT_FOLDER.fullmatch(label) or label.lower() in SPLIT_WORDS)}
    labels = {file.path: label for (_, label), files in by_folder.items() for file in files if len(names) > 1}
    folders = {name: labels[path] for name in tree.names if (path := tree.describe(name)) in labels}
    classes: Classes = defaultdict(list)
    for split, label, file in sorted(labelled_by_tables(tree, load_options, folders), key=lambda entry: entry[2].path):
        classes[split, label].append(file)
    return classes


def _class_lists(tree: Tree) -> Classes:
    """CIFAR-FS as data/<class>/ with splits/bertinetto/train.txt and its like."""
    lists = {name: split for name, split in _split_files(tree, ".txt").items() if "splits/bertinetto/" in name}
    folders = defaultdict(list)
    for name in _images(tree) if lists else []:
        folders[PurePosixPath(name).parent.name].append(name)
    entries = []
    for name, split in lists.items():
        for label in read_text(tree.read(name), tree.describe(name)).split():
            if label not in folders:
                raise InputError(f"{tree.describe(name)} lists {label}, which has no folder of images.")
            entries += [(split, label, image) for image in folders[label]]
    return _grouped(tree, entries)


def _cub(tree: Tree) -> Classes:
    """CUB-200-2011, split 100 / 50 / 50 as by Chen et al. (2019)."""
    marker = "attributes/class_attribute_labels_continuous.txt"
    root = next((name.removesuffix(marker) for name in tree.names if name.endswith(marker)), None)
    images = [] if root is None else [name for name in _images(tree) if name.startswith(f"{root}images/")]
    labels = [PurePosixPath(name).parent.name for name in images]
    splits = {label: ("train", "val", "train", "test")[index % 4] for index, label in enumerate(sorted(set(labels)))}
    return _grouped(tree, ((splits[label], label, name) for label, name in zip(labels, images, strict=True)))


def _images(tree: Tree) -> list[str]:
    return [name for name in tree.names if is_image_name(name)]


def _split_files(tree: Tree, suffix: str) -> dict[str, str]:
    stems = {name: PurePosixPath(name).stem.lower() for name in tree.names if name.lower().endswith(suffix)}
    return {name: SPLIT_WORDS[stem] for name, stem in stems.items() if stem in SPLIT_WORDS}


def _grouped(tree: Tree, entries: Iterable[tuple[str | None, str, str]]) -> Classes:
    classes: Classes = defaultdict(list)
    for split, label, name in sorted(entries, key=lambda entry: entry[2]):
        classes[split, label].append(ImageFile.in_tree(tree, name))
    return classes
