"""Whether a table that cannot be read may hold labels other than the names of the class folders beside it."""

import posixpath
import re
from collections import defaultdict

from fsl_fast._utils.errors import InputError
from fsl_fast.io.columns import LABEL_HEADERS, ONES, PREDICTION_HEADERS, ZEROS, find_column
from fsl_fast.io.image_files import is_image_name
from fsl_fast.io.spellings import spelling_key
from fsl_fast.io.splits import split_of_file
from fsl_fast.io.tables import read_sheets

CELL_END = re.compile(r'[,;\t|":]')  # in CSV of any dialect, and in JSON


def may_hold_other_labels(content: bytes, name: str, folder_labels: dict[str, str]) -> bool:
    """Return whether the table would give the labels if it were mended. `folder_labels` has each photo's folder.

    One that names no photo, only describes the photos, or repeats their folders can be passed over.
    """
    folders_by_name = defaultdict(set)
    for path, label in folder_labels.items():
        file_name = posixpath.basename(path)
        for key in (file_name, posixpath.splitext(file_name)[0]):
            folders_by_name[key].add(spelling_key(label))

    rows = _rough_rows(content, name)
    rows_of_photos = []
    folders = set()
    repeats_folders = True
    for row in rows:
        names = [re.split(r"[/\\]", cell)[-1] for cell in row]
        own_folders = {folder for each in names for folder in folders_by_name.get(each, ())}
        if own_folders or any(map(is_image_name, names)):
            rows_of_photos.append(row)
            folders |= own_folders
            repeats_folders &= not own_folders.isdisjoint(map(spelling_key, row))
    if repeats_folders or any(find_column(row, PREDICTION_HEADERS) is not None for row in rows):
        return False

    lists_most = 2 * len(rows_of_photos) >= len(folder_labels)
    is_text = name.lower().endswith(".txt")
    if is_text and not lists_most and split_of_file(name) is None:  # a note may mention a few photos
        return False
    has_label_heading = any(find_column(row, LABEL_HEADERS) is not None for row in rows)
    is_one_hot = all(sum(cell.lower() in ONES + ZEROS for cell in row) > 1 for row in rows_of_photos)
    return has_label_heading or is_one_hot or (len(folders) == 1 and lists_most and not is_text)


def _rough_rows(content: bytes, name: str) -> list[list[str]]:
    """Return the filled cells of each row, as far as they can be made out in any encoding and dialect."""
    if name.lower().endswith(".xlsx"):
        try:
            rows = [row for sheet in read_sheets(content, name).values() for row in sheet.values()]
        except InputError:
            return []
    else:
        text = content.replace(b"\0", b"").decode("utf-8", "replace")  # ASCII is the same in all, but for the zeros
        rows = [CELL_END.split(line) for line in text.splitlines()]
    return [[cell.strip() for cell in row if cell.strip()] for row in rows]
