"""The classes of a folder or a zip: class folders, or a published data set's own layout."""

import logging
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import TypeAlias

from fsl_fast._utils.errors import InputError, NoClassesError, listed
from fsl_fast.io.detections import Annotations, find_annotations, label_photos
from fsl_fast.io.folder_tables import groups_in_tables, labelled_by_tables, table_names, with_groups
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.inspection import is_bad, is_good
from fsl_fast.io.inventory import REVIEW, Inventory, is_in_review
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.io.pickles import PICKLE_NAME, read_pickle
from fsl_fast.io.spellings import spelling_key
from fsl_fast.io.splits import SPLIT_WORDS, is_split_name, parse_split_name, split_folders
from fsl_fast.io.tables import read_text
from fsl_fast.io.trees import Tree

PHOTO_FOLDER = re.compile("(jpeg|png)?images?|imgs?|photos|data", re.IGNORECASE)  # in which an export keeps all photos
CUB_MARKER = "attributes/class_attribute_labels_continuous.txt"  # the file by which CUB is recognised
CUB_SPLITS = ("train", "val", "train", "test")  # which its classes are given in turn

Classes: TypeAlias = dict[tuple[str | None, str], list[ImageFile]]  # by (split or None, class name)
Entry: TypeAlias = tuple[str | None, str, str]  # a photo's split, class and name

logger = logging.getLogger(__name__)


def find_classes(tree: Tree, load_options: LoadOptions = AS_FOUND, *, of_good_parts: bool = False) -> Classes:
    """Return the classes of the first layout that fits, sorted by name and then by split. Say what is left out.

    With `of_good_parts` the classes serve only to tell good parts from others, and what has no bearing on that passes.
    """
    inventory = Inventory(tree)
    classes = _from_pickles(inventory) or _from_class_lists(inventory) or _from_cub(inventory)
    if not classes:
        classes = _from_own_layout(inventory, load_options, of_good_parts)
    if not classes:
        raise _no_classes_error(inventory)

    groups = groups_in_tables(inventory, load_options)
    inventory.log()
    unused = inventory.unused_photos()
    if unused:
        message = f"Images of {tree.root} that have no class are left out: {len(unused):,} ({listed(unused, 3)})."
        warnings.warn(message, stacklevel=2)
    return {key: with_groups(classes[key], groups) for key in sorted(classes, key=lambda key: (key[1], key[0] or ""))}


def _from_own_layout(inventory: Inventory, load_options: LoadOptions, of_good_parts: bool) -> Classes:
    """Take the labels from tables, or else from a detection export, or else from the folders' names."""
    annotations = find_annotations(inventory)
    by_folders = _class_folder_entries(inventory.photos)
    folder_labels = {name: label for _, label, name in by_folders}
    if len({label for label in folder_labels.values() if not is_split_name(label)}) < 2:
        folder_labels = {}

    tables = table_names(inventory.tree)
    if annotations:  # whose text files hold boxes and lists of splits
        tables = [name for name in tables if not name.lower().endswith(".txt")]
    images = labelled_by_tables(inventory, tables, load_options, folder_labels)
    if images:
        classes: Classes = defaultdict(list)
        for image in sorted(images, key=lambda image: image.file.path):
            classes[image.split, image.label].append(image.file)
        return classes

    if annotations and of_good_parts and _only_marks_components(inventory, annotations, folder_labels):
        annotations = None
    if annotations and _annotations_give_the_classes(inventory.tree, annotations, folder_labels):
        entries = label_photos(inventory, annotations)
        logger.info("%s: labels from its %s annotations", inventory.tree.root, annotations.kind)
        return _group_by_class(inventory, entries)

    _check_splits(inventory, by_folders)
    class_folders = {posixpath.dirname(name) for _, _, name in by_folders}
    inventory.check_no_class_is_lost(class_folders, is_good if of_good_parts else None)
    return _group_by_class(inventory, by_folders)


def _no_classes_error(inventory: Inventory) -> NoClassesError:
    root = inventory.tree.root
    if inventory.photos and all(map(is_in_review, inventory.photos)):
        return NoClassesError(f"Every image of {root} is still in {REVIEW}. Move them into class folders first.")
    archives = [name for name in inventory.others if name.lower().endswith((".zip", ".tar", ".tgz", ".gz"))]
    fix = f"Name one zip, or unpack: {listed(archives)}." if archives else "Put each class's images in a folder."
    if inventory.left_out() and not inventory.photos and not archives:
        fix += f" Its files are left out as {inventory.left_out()}."
    return NoClassesError(f"{root} holds no folders of images. {fix}")


def _only_marks_components(inventory: Inventory, annotations: Annotations, folder_labels: dict[str, str]) -> bool:
    """Return whether the annotations mark things that every part has, and so say nothing of which parts are good."""
    marked = {photo: classes for photo, classes in annotations.classes.items() if classes}
    if any(is_good(label) or is_bad(label) for label in set().union(*marked.values())):
        return False
    folders = {posixpath.dirname(photo) for photo in marked}
    if any(photo not in marked and posixpath.dirname(photo) in folders for photo in inventory.photos):
        return False  # what only some photos have may be a defect
    return bool(folder_labels) or any(len(classes) > 1 for classes in marked.values())


def _annotations_give_the_classes(tree: Tree, annotations: Annotations, folder_labels: dict[str, str]) -> bool:
    """Return whether the annotations give the classes, or only mark things in photos that lie in class folders."""
    pairs = {
        (folder_labels[photo], label)
        for photo, classes in annotations.classes.items()
        for label in classes
        if photo in folder_labels
    }
    folders, marked = {folder for folder, _ in pairs}, {label for _, label in pairs}
    if all(PHOTO_FOLDER.fullmatch(posixpath.basename(folder)) for folder in folders):
        return True
    folder_names = {spelling_key(posixpath.basename(folder)) for folder in folders}
    share_names = any(spelling_key(label) in folder_names for label in marked)
    if share_names or len(folders) == 1 or len(pairs) == len(folders):
        return False
    raise InputError(
        f"The classes of {tree.root} may be its folders ({listed(sorted(folders), 3)}) or those of its "
        f"{annotations.kind} annotations ({listed(sorted(marked), 3)}). "
        "Move the annotations out, or put the photos into one folder."
    )


def _check_splits(inventory: Inventory, entries: list[Entry]) -> None:
    """Refuse splits that have no class folders in them, and a class that would be lost for lying in no split."""
    root = inventory.tree.root
    folders = {posixpath.dirname(name) for name in inventory.photos if not is_in_review(name)}
    splits = split_folders(folders)
    has_tables = bool(table_names(inventory.tree))
    labels = {label for _, label, _ in entries}
    # A lone "train" may be one more class of vehicles, and a lone "train2017" is none.
    are_splits = all(is_split_name(label) and (has_tables or label.lower() not in SPLIT_WORDS) for label in labels)
    if len(labels) > 1 and len(set(map(parse_split_name, labels))) == 1:  # "test1" and "test2" are no two splits
        are_splits = False
    if splits and len(labels) == 1:
        are_splits = are_splits or bool(PHOTO_FOLDER.fullmatch(min(labels)))
    if are_splits and (labels or splits):
        message = f"The folders of {root} are splits, and no table beside them has labels."
        if has_tables:
            raise NoClassesError(f"{message} Give the table in place of the folder, to see why.")
        raise NoClassesError(f"{message} Put class folders into them, or rename them if they are classes.")

    split_parents = {"/".join(folder.split("/")[:level]) for folder, (_, level) in splits.items()}
    unsplit = sorted(folders - splits.keys() - split_parents - {""})
    if len(split_parents) == 1:  # what lies right beside the splits, such as "unlabelled", is only left out
        unsplit = [folder for folder in unsplit if not PurePosixPath(folder).is_relative_to(min(split_parents))]
    if splits and unsplit:
        raise InputError(
            f"The classes of {root} have splits, but for: {listed(unsplit, 3)}. "
            "Move those out, or put their images into a folder 'train'."
        )


def _class_folder_entries(photos: list[str]) -> list[Entry]:
    """Take each folder of photos for a class. The folders of splits may lie above the classes or inside them."""
    folder_of = {name: posixpath.dirname(name) for name in photos if not is_in_review(name)}
    parts_of = {folder: folder.split("/") for folder in set(folder_of.values()) if folder}
    splits = split_folders(parts_of)
    if splits:
        # What wraps all the splits is no class, even of a split that has no folders in it.
        wrappers = len(PurePosixPath(posixpath.commonpath(list(splits))).parts)
        parts_of = {
            folder: _without_split(parts_of[folder][wrappers:], level - wrappers)
            for folder, (_, level) in splits.items()
        }
    label_of = {folder: "/".join(parts) for folder, parts in _without_wrappers(parts_of).items()}
    split_of = {folder: splits[folder][0] for folder in label_of if folder in splits}
    if len(set(split_of.values())) < 2:  # beside a flat "test", "train" holds the only labelled images
        split_of = {}
    return [(split_of.get(folder), label_of[folder], name) for name, folder in folder_of.items() if folder in label_of]


def _without_split(parts: list[str], level: int) -> list[str]:
    """Return a path's folders without the split's, which an unpacked zip may have twice."""
    below = parts[level + 1 :]
    if len(below) > 1 and below[0] == parts[level]:
        below = below[1:]
    return parts[:level] + below


def _without_wrappers(folders_of: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return each path's folders, less those that wrap all the classes. A path that ends in one is dropped."""
    while True:
        folders_of = {name: folders for name, folders in folders_of.items() if folders}
        top_folders = {folders[0] for folders in folders_of.values()}
        if len(top_folders) != 1 or max(map(len, folders_of.values())) == 1:
            return folders_of
        folders_of = {name: folders[1:] for name, folders in folders_of.items()}


def _from_pickles(inventory: Inventory) -> Classes:
    """Read miniImageNet's caches, of which there is one for each split."""
    tree = inventory.tree
    classes: Classes = {}
    for name in tree.names:
        match = PICKLE_NAME.search(name)
        if match is None:
            continue
        inventory.used.add(name)
        split = SPLIT_WORDS[match[1]]
        for label, images in read_pickle(tree.read(name), tree.describe(name)).items():
            classes[split, label] = [
                ImageFile.in_memory(f"{tree.describe(name)}/{label}/{number}", image)
                for number, image in enumerate(images)
            ]
    return classes


def _from_class_lists(inventory: Inventory) -> Classes:
    """Read CIFAR-FS as data/<class>/, with splits/bertinetto/train.txt and its like."""
    tree = inventory.tree
    split_of_list = {}
    for name in tree.names:
        if "splits/bertinetto/" in name and name.lower().endswith(".txt"):
            stem = PurePosixPath(name).stem.lower()
            if stem in SPLIT_WORDS:
                split_of_list[name] = SPLIT_WORDS[stem]
    if not split_of_list:
        return {}

    images_of_folder = defaultdict(list)
    inventory.used.update(split_of_list)
    for name in inventory.photos:
        images_of_folder[PurePosixPath(name).parent.name].append(name)
    entries = []
    for name, split in split_of_list.items():
        for label in read_text(tree.read(name), tree.describe(name)).split():
            if label not in images_of_folder:
                raise InputError(f"{tree.describe(name)} lists {label}, which has no folder of images.")
            entries += [(split, label, image) for image in images_of_folder[label]]
    return _group_by_class(inventory, entries)


def _from_cub(inventory: Inventory) -> Classes:
    """Read CUB-200-2011, split 100 / 50 / 50 as by Chen et al. (2019)."""
    marker = next((name for name in inventory.others if name.endswith(CUB_MARKER)), None)
    if marker is None:
        return {}
    folder = marker.removesuffix(CUB_MARKER) + "images/"
    label_of = {name: PurePosixPath(name).parent.name for name in inventory.photos if name.startswith(folder)}
    labels = sorted(set(label_of.values()))
    split_of = {label: CUB_SPLITS[index % len(CUB_SPLITS)] for index, label in enumerate(labels)}
    return _group_by_class(inventory, ((split_of[label], label, name) for name, label in label_of.items()))


def _group_by_class(inventory: Inventory, entries: Iterable[Entry]) -> Classes:
    """Turn (split, label, image's name) into classes, each with its images in the order of their names."""
    classes: Classes = defaultdict(list)
    for split, label, name in sorted(entries, key=lambda entry: entry[2]):
        classes[split, label].append(inventory.take(name))
    return classes
