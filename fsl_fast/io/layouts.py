"""The classes of a folder or a zip: class folders, or a published data set's own layout."""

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

# A folder such as train_images.
SPLIT_FOLDER = re.compile(rf"({'|'.join(SPLIT_WORDS)})[-_ ]?(images?|imgs?|photos|set|data)", re.IGNORECASE)
REVIEW = "_review"  # where `predict --sort-into` puts the photos that it gives no class
CUB_MARKER = "attributes/class_attribute_labels_continuous.txt"  # the file by which CUB is recognised
CUB_SPLITS = ("train", "val", "train", "test")  # which its classes are given in turn

Classes: TypeAlias = dict[tuple[str | None, str], list[ImageFile]]  # by (split or None, class name)


def find_classes(tree: Tree, load_options: LoadOptions = AS_FOUND) -> Classes:
    """Return the classes of the first layout that fits, sorted by name and then by split."""
    layouts = (
        _from_pickles,
        _from_class_lists,
        _from_cub,
        partial(_from_tables, load_options=load_options),
        _from_class_folders,
    )
    for layout in layouts:
        classes = layout(tree)
        if classes:
            _check_not_only_splits(tree, classes)
            return {key: classes[key] for key in sorted(classes, key=lambda key: (key[1], key[0] or ""))}

    images = _image_names(tree)
    if images and all(REVIEW in name.split("/") for name in images):
        raise NoClassesError(f"Every image of {tree.root} is still in {REVIEW}. Move them into class folders first.")
    archives = [name for name in tree.names if name.lower().endswith((".zip", ".tar", ".tgz", ".gz"))]
    fix = f"Name one zip, or unpack: {listed(archives)}." if archives else "Put each class's images in a folder."
    raise NoClassesError(f"{tree.root} holds no folders of images. {fix}")


def _check_not_only_splits(tree: Tree, classes: Classes) -> None:
    """Refuse classes such as train_images and test_images, whose real labels have not been found."""
    has_tables = _has_tables(tree)
    for _, label in classes:
        is_split = SPLIT_FOLDER.fullmatch(label) or (has_tables and label.lower() in SPLIT_WORDS)
        if not is_split:
            return
    message = f"The folders of {tree.root} are splits, and no table beside them has labels."
    if has_tables:
        message += " Give the table in place of the folder, to see why."
    raise NoClassesError(message)


def _from_class_folders(tree: Tree) -> Classes:
    """Take each folder of images for a class. The classes may lie in a folder for each split."""
    images = [name for name in _image_names(tree) if f"/{REVIEW}/" not in f"/{name}"]
    folders_of = _without_wrappers({name: name.split("/")[:-1] for name in images})
    split_of = {name: SPLIT_WORDS.get(folders[0].lower()) for name, folders in folders_of.items()}
    below_splits = {name: folders[1:] for name, folders in folders_of.items() if split_of[name] and len(folders) > 1}
    splits = {split_of[name] for name in below_splits}
    # Beside other classes, "train" is one of vehicles. Beside a flat "test", it holds the only labelled images.
    if len(splits) > 1 or (splits and all(split_of.values())):
        folders_of = below_splits

    left_out = [name for name in images if name not in folders_of]
    if folders_of and left_out:
        warnings.warn(
            f"Images of {tree.root} that lie in no class's folder are left out: {listed(left_out, 3)}.", stacklevel=2
        )
    entries = []
    for name, folders in folders_of.items():
        split = split_of[name] if len(splits) > 1 else None
        entries.append((split, "/".join(folders), name))
    return _group_by_class(tree, entries)


def _without_wrappers(folders_of: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return each image's folders, less those that wrap all the classes. An image beside such a folder is dropped."""
    while True:
        folders_of = {name: folders for name, folders in folders_of.items() if folders}
        top_folders = {folders[0] for folders in folders_of.values()}
        if len(top_folders) != 1 or max(map(len, folders_of.values())) == 1:
            return folders_of
        folders_of = {name: folders[1:] for name, folders in folders_of.items()}


def _from_pickles(tree: Tree) -> Classes:
    """Read miniImageNet's caches, of which there is one for each split."""
    classes: Classes = {}
    for name in tree.names:
        match = PICKLE_NAME.search(name)
        if match is None:
            continue
        split = SPLIT_WORDS[match[1]]
        for label, images in read_pickle(tree.read(name), tree.describe(name)).items():
            classes[split, label] = [
                ImageFile.in_memory(f"{tree.describe(name)}/{label}/{number}", image)
                for number, image in enumerate(images)
            ]
    return classes


def _from_tables(tree: Tree, load_options: LoadOptions) -> Classes:
    """Read the labels from tables beside the images."""
    if not _has_tables(tree):
        return {}
    images = labelled_by_tables(tree, load_options, _folder_labels(tree))
    classes: Classes = defaultdict(list)
    for image in sorted(images, key=lambda image: image.file.path):
        classes[image.split, image.label].append(image.file)
    return classes


def _folder_labels(tree: Tree) -> dict[str, str]:
    """Return the class folder of each image, or nothing unless two or more of those are no splits."""
    with warnings.catch_warnings(action="ignore"):  # they are given later, if the folders are used
        classes = _from_class_folders(tree)
    labels = {label for _, label in classes if not SPLIT_FOLDER.fullmatch(label) and label.lower() not in SPLIT_WORDS}
    if len(labels) < 2:
        return {}
    label_of_path = {file.path: label for (_, label), files in classes.items() for file in files}
    path_of_name = {name: tree.describe(name) for name in tree.names}
    return {name: label_of_path[path] for name, path in path_of_name.items() if path in label_of_path}


def _from_class_lists(tree: Tree) -> Classes:
    """Read CIFAR-FS as data/<class>/, with splits/bertinetto/train.txt and its like."""
    split_of_list = {}
    for name in tree.names:
        if "splits/bertinetto/" in name and name.lower().endswith(".txt"):
            stem = PurePosixPath(name).stem.lower()
            if stem in SPLIT_WORDS:
                split_of_list[name] = SPLIT_WORDS[stem]
    if not split_of_list:
        return {}

    images_of_folder = defaultdict(list)
    for name in _image_names(tree):
        images_of_folder[PurePosixPath(name).parent.name].append(name)
    entries = []
    for name, split in split_of_list.items():
        for label in read_text(tree.read(name), tree.describe(name)).split():
            if label not in images_of_folder:
                raise InputError(f"{tree.describe(name)} lists {label}, which has no folder of images.")
            entries += [(split, label, image) for image in images_of_folder[label]]
    return _group_by_class(tree, entries)


def _from_cub(tree: Tree) -> Classes:
    """Read CUB-200-2011, split 100 / 50 / 50 as by Chen et al. (2019)."""
    marker = next((name for name in tree.names if name.endswith(CUB_MARKER)), None)
    if marker is None:
        return {}
    folder = marker.removesuffix(CUB_MARKER) + "images/"
    label_of = {name: PurePosixPath(name).parent.name for name in _image_names(tree) if name.startswith(folder)}
    labels = sorted(set(label_of.values()))
    split_of = {label: CUB_SPLITS[index % len(CUB_SPLITS)] for index, label in enumerate(labels)}
    return _group_by_class(tree, ((split_of[label], label, name) for name, label in label_of.items()))


def _image_names(tree: Tree) -> list[str]:
    return [name for name in tree.names if is_image_name(name)]


def _has_tables(tree: Tree) -> bool:
    return any(name.lower().endswith(SUFFIXES) for name in tree.names)


def _group_by_class(tree: Tree, entries: Iterable[tuple[str | None, str, str]]) -> Classes:
    """Turn (split, label, image's name) into classes, each with its images in the order of their names."""
    classes: Classes = defaultdict(list)
    for split, label, name in sorted(entries, key=lambda entry: entry[2]):
        classes[split, label].append(ImageFile.in_tree(tree, name))
    return classes
