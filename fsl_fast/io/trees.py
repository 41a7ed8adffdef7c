"""A folder or a zip, as a list of files."""

import os
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path, PurePosixPath

from fsl_fast._utils.errors import InputError, UnreadableImageError

MAX_MEMBER_BYTES = 1 << 29  # that one file of a zip may expand to
MAX_ARCHIVE_BYTES = 1 << 38  # that a whole zip may expand to
# Images barely compress. So a zip that expands past MAX_MEMBER_BYTES, and to this many times its size, holds none.
MAX_EXPANSION = 100
UTF_8_FLAG = 0x800  # the bit by which a zip says that a name is in UTF-8
# What systems, file servers and editors keep among a user's files. "trash" and "recycle bin" may be classes.
HIDDEN = re.compile(
    r"\..*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini|Icon\r|lost\+found|LOST\.DIR|FOUND\.\d{3}"
    r"|\$RECYCLE[. ]BIN|RECYCLE\.BIN|(?-i:RECYCLER|RECYCLE BIN|Recycle Bin)|S-1-5-[\d-]+"
    r"|System Volume Information|Network Trash Folder|Temporary Items"
    r"|[#@]recycle|[#~]snapshot|@eaDir|@Recently-Snapshot|@__thumb",
    re.IGNORECASE | re.DOTALL,
)
BIN_INDEX = "INFO2"  # the file by which the recycle bin of an old Windows is told from a class


class Tree:
    """The files of a folder or a zip.

    `names` are sorted paths below the root, with forward slashes, and without what systems and editors hide.
    That is in `hidden`, where a folder stands for all its files. `folders` are the other folders, even empty ones.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._archive: zipfile.ZipFile | None = None
        self._members: dict[str, zipfile.ZipInfo] = {}
        if root.is_dir():
            entries = list(walk(root, with_all=True))
        else:
            try:
                self._archive = zipfile.ZipFile(root)
            except zipfile.BadZipFile as error:
                raise InputError(f"{root} is not a whole zip archive. Fetch or pack it again.") from error
            check_expansion(root, self._archive.infolist())
            self._members = {_member_name(member): member for member in self._archive.infolist() if not member.is_dir()}
            folders = [f"{_member_name(member)}/" for member in self._archive.infolist() if member.is_dir()]
            entries = [*self._members, *folders]
        self.names, self.folders, self.hidden = _sort_out(entries)

    def read(self, name: str) -> bytes:
        if self._archive is None:
            return (self.root / name).read_bytes()
        try:
            return self._archive.read(self._members[name])
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise UnreadableImageError(f"{self.describe(name)} cannot be unpacked: {error}.") from error

    def describe(self, name: str) -> str:
        """Return the path by which a message names that file."""
        return str(self.root / name)

    def is_broken_link(self, name: str) -> bool:
        return self._archive is None and not (self.root / name).exists()

    def files(self) -> list[Path]:
        """Return the files on disk whose change would change the tree's content."""
        if self._archive:
            return [self.root]
        return [self.root / name for name in self.names]

    def close(self) -> None:
        if self._archive:
            self._archive.close()


def check_expansion(archive: Path, members: Sequence[zipfile.ZipInfo]) -> None:
    """Refuse a zip that would expand too far. The sizes that it declares will do, since zipfile reads no more."""
    for member in members:
        if member.file_size > MAX_MEMBER_BYTES:
            raise InputError(
                f"{archive / member.filename} expands to over {MAX_MEMBER_BYTES >> 20} MiB. "
                "Unpack the archive yourself."
            )
    total = sum(member.file_size for member in members)
    allowed = max(MAX_MEMBER_BYTES, MAX_EXPANSION * archive.stat().st_size)
    if total > min(allowed, MAX_ARCHIVE_BYTES):
        raise InputError(
            f"{archive} expands to {total / 2**30:,.1f} GiB. The limit is {MAX_EXPANSION} times its size, "
            f"and {MAX_ARCHIVE_BYTES >> 30} GiB. Unpack it yourself."
        )


def _member_name(member: zipfile.ZipInfo) -> str:
    """Return the path of a file in a zip, relative and with forward slashes."""
    name = member.filename
    if not member.flag_bits & UTF_8_FLAG:  # macOS and Info-ZIP write UTF-8 without saying so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return PurePosixPath(name.replace("\\", "/")).as_posix().lstrip("/")


def _sort_out(entries: Sequence[str]) -> tuple[list[str], list[str], list[str]]:
    """Return the files, the folders and the hidden ones among these paths. A folder's path ends in a slash."""
    bins = {entry.removesuffix(f"/{BIN_INDEX}") for entry in entries if entry.endswith(f"/{BIN_INDEX}")}
    names_by_folder = defaultdict(list)
    for entry in entries:
        folder, _, name = entry.rpartition("/")
        names_by_folder[folder].append(name)

    files, folders, hidden = [], set(), set()
    for folder, names in names_by_folder.items():
        parts = folder.split("/") if folder not in ("", ".") else []
        for length, part in enumerate(parts, 1):
            path = "/".join(parts[:length])
            if is_hidden(part) or path in bins:
                hidden.add(path)
                break
            folders.add(path)
        else:
            for name in filter(None, names):
                path = "/".join([*parts, name])
                if is_hidden(name):
                    hidden.add(path)
                else:
                    files.append(path)
    return sorted(files), sorted(folders), sorted(hidden)


def walk(
    folder: Path, depth: float = inf, above: frozenset[Path] = frozenset(), *, with_all: bool = False
) -> Iterator[str]:
    """Yield the paths of the files below a folder, relative to it.

    Symbolic links are followed, but not back into one of the folders `above`. With a `depth`, the walk is only a
    search, and passes in silence over what it cannot read. `with_all` also yields each folder, with a slash at its
    end, and the names of hidden files and folders, which are never entered.
    """
    is_search = depth < inf
    resolved = folder.resolve()
    if resolved in above or depth < 0:
        return
    if is_search and not os.access(folder, os.R_OK | os.X_OK):
        return
    if with_all:
        yield ""
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                if with_all:
                    yield entry.name
                continue
            if entry.is_dir():
                for name in walk(folder / entry.name, depth - 1, above | {resolved}, with_all=with_all):
                    yield f"{entry.name}/{name}"
            elif entry.is_file() or not Path(entry.path).exists():  # a broken link is named when it is read
                yield entry.name
            elif not is_search:
                warnings.warn(f"{entry.path} is a pipe or a device, and is left out.", stacklevel=2)


def is_hidden(name: str) -> bool:
    return bool(HIDDEN.fullmatch(name))
