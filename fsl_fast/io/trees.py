"""A folder or a zip, as a list of files."""

import os
import warnings
import zipfile
import zlib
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


class Tree:
    """The files of a folder or a zip.

    `names` are sorted paths below the root, with forward slashes, and without what systems and editors hide.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._archive: zipfile.ZipFile | None = None
        self._members: dict[str, zipfile.ZipInfo] = {}
        if root.is_dir():
            names = list(walk(root))
        else:
            try:
                self._archive = zipfile.ZipFile(root)
            except zipfile.BadZipFile as error:
                raise InputError(f"{root} is not a whole zip archive. Fetch or pack it again.") from error
            check_expansion(root, self._archive.infolist())
            self._members = {_member_name(member): member for member in self._archive.infolist() if not member.is_dir()}
            names = list(self._members)
        self.names = sorted(name for name in names if not any(map(_is_hidden, name.split("/"))))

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


def walk(folder: Path, depth: float = inf, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Yield the paths of the files below a folder, relative to it.

    Symbolic links are followed, but not back into one of the folders `above`. With a `depth`, the walk is only a
    search, and passes in silence over what it cannot read.
    """
    is_search = depth < inf
    resolved = folder.resolve()
    if resolved in above or depth < 0:
        return
    if is_search and not os.access(folder, os.R_OK | os.X_OK):
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                continue
            if entry.is_dir():
                for name in walk(folder / entry.name, depth - 1, above | {resolved}):
                    yield f"{entry.name}/{name}"
            elif entry.is_file() or not Path(entry.path).exists():  # a broken link is named when it is read
                yield entry.name
            elif not is_search:
                warnings.warn(f"{entry.path} is a pipe or a device, and is left out.", stacklevel=2)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
