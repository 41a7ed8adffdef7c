"""What every form of a comparison's table shares: the rows' names, their blocks, and the protocol in words."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias

Row: TypeAlias = dict[str, Any]

FEW_EPISODES = 30  # below it, an interval is Student's
UNEVEN = "With Dirichlet, the queries' classes have uneven shares, which are drawn from that distribution."
CAPPED = "Where capped, classes had too few images, and episodes were more even than asked."


class Block(NamedTuple):
    """The lines of a table that compete with each other: those of one data set that are transductive, or are not."""

    heading: str  # empty where the table needs none
    lines: dict[str, dict[str, Row]]  # by the contender's name, and then by the setting

    def is_best(self, row: Row) -> bool:
        rivals = [line[row["setting"]] for line in self.lines.values() if row["setting"] in line]
        return all(round(rival["accuracy"], 4) <= round(row["accuracy"], 4) for rival in rivals)  # as they are shown

    def baseline_names(self) -> list[str]:
        return [name for name, line in self.lines.items() if any(row["is_baseline"] for row in line.values())]


def blocks(rows: Sequence[Row], *, stars: bool = True) -> list[Block]:
    """Return the blocks in their order, with each data set's transductive lines after its others."""
    names = contender_names(rows, stars=stars)
    datasets = short_dataset_names(rows)
    found = []
    for dataset, short_name in datasets.items():
        for transductive in (False, True):
            lines: dict[str, dict[str, Row]] = defaultdict(dict)
            for row in rows:
                if row["dataset"] == dataset and row["transductive"] == transductive:
                    lines[names[id(row)]][row["setting"]] = row
            words = [short_name] if len(datasets) > 1 else []
            if transductive:
                words.append("transductive" if words else "Transductive")
            if lines:
                found.append(Block(", ".join(words), dict(lines)))
    return found


def settings_of(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(row["setting"] for row in rows))


def contender_names(rows: Sequence[Row], *, stars: bool = True) -> dict[int, str]:
    """Return the name of each row's contender, by the row's `id`. What all of them share is left to the notes."""
    share_encoder, share_features = _is_shared(rows, "encoder"), _is_shared(rows, "features")
    names = {}
    for row in rows:
        name = row["name"] or row["head"]
        if stars and row["transductive"]:
            name += "*"
        if not share_encoder and not row["name"]:
            name += f" on {row['encoder']}"
        if not share_features and row["features"] != "embedding":
            name += f" ({row['features']})"
        names[id(row)] = name
    return names


def short_dataset_names(rows: Sequence[Row]) -> dict[str, str]:
    """Return each data set's name without its folders, or the parts that CoOp's files share, if they stay distinct."""
    names = {row["dataset"]: row["dataset"] for row in rows}
    short = {name: PurePath(name).name.removeprefix("split_zhou_").removesuffix(".json") or name for name in names}
    return short if len(set(short.values())) == len(short) else names


def interval_note(rows: Sequence[Row]) -> str:
    """Return the sentence that says what the figures are."""
    counts = {row["episodes"] for row in rows}
    if counts == {1}:
        return "Accuracy in %."
    kind = " (Student's t)" if max(counts) < FEW_EPISODES else ""
    return f"Accuracy in % ± its 95% interval over the episodes{kind}."


def protocol_notes(rows: Sequence[Row]) -> list[str]:
    """Return the sentences that say what was tested, with which features, and how options were chosen."""

    def values_of(key: str, form: str = "") -> str:
        return " or ".join(dict.fromkeys(format(row[key], form) for row in rows))

    parts = []
    if _is_shared(rows, "encoder"):
        parts.append(f"encoder: {rows[0]['encoder']}")
    if _is_shared(rows, "dataset"):
        parts.append(f"data: {short_dataset_names(rows)[rows[0]['dataset']]}")
    parts.append(values_of("images"))
    if all(row["is_all_way"] for row in rows):
        parts.append("all classes at once")
    episodes = "1 episode" if all(row["episodes"] == 1 for row in rows) else f"{values_of('episodes', ',')} episodes"
    queries = re.sub(r" quer(?:y|ies) a class(?= or \d)", "", values_of("queries"))
    parts.append(f"{episodes}, {queries}, seed {values_of('seed')}.")
    protocol = "; ".join(parts)

    notes = [protocol[0].upper() + protocol[1:], _features_note(rows), *_choice_notes(rows)]
    if any(row["groups"] for row in rows):
        grouped = dict.fromkeys(short_dataset_names(rows)[row["dataset"]] for row in rows if row["groups"])
        notes.append(f"No group of {' or '.join(grouped)} is among both the examples and the queries.")
    if any(row["imbalance"] for row in rows):
        notes.append(UNEVEN)
    if any(row["is_capped"] for row in rows):
        notes.append(CAPPED)
    return notes


def _features_note(rows: Sequence[Row]) -> str:
    features = rows[0]["features"] if _is_shared(rows, "features") else "embedding"
    note = "Each method gets " + ("its own embedding" if features == "own embedding" else f"the encoder's {features}")
    if any(row["has_names"] for row in rows):
        note += " and the classes' names"
    return note + ("." if _is_shared(rows, "features") else ", unless its row names other features.")


def _choice_notes(rows: Sequence[Row]) -> list[str]:
    """Return a sentence for each contender whose options were chosen, with its values in the order of the settings."""
    notes = []
    for block in blocks(rows, stars=False):
        for name, line in block.lines.items():
            chosen = [row for row in line.values() if row["chosen"]]
            if not chosen:
                continue
            values = []
            for key in chosen[0]["chosen"]:
                texts = [str(row["chosen"][key]) for row in chosen]
                if len(set(texts)) == 1:
                    values.append(f"{key} = {texts[0]}")
                else:
                    values.append(f"{key} = {' / '.join(texts)} by setting")
            where = "" if _is_shared(rows, "dataset") else f" ({short_dataset_names(rows)[chosen[0]['dataset']]})"
            notes.append(f"Chosen on {chosen[0]['chosen_on']} for {name}{where}: {', '.join(values)}.")
    return notes


def _is_shared(rows: Sequence[Row], key: str) -> bool:
    """Return whether all the rows have the same value for the key."""
    return len({row[key] for row in rows}) == 1
