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

# What a zip may expand to, in bytes: one file of it, and the whole. Images barely compress, so a whole that is over
# the first limit and many times its zip is no set of images.
MAX_MEMBER_BYTES, MAX_ARCHIVE_BYTES, MAX_EXPANSION = 1 << 29, 1 << 38, 100
UTF_8_FLAG = 0x800


class Tree:
    """`names` are sorted paths below the root, with forward slashes, and without what systems and editors hide."""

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
        return str(self.root / name)

    def files(self) -> list[Path]:
        """Those on disk whose change would change the content."""
        return [self.root] if self._archive else [self.root / name for name in self.names]

    def close(self) -> None:
        if self._archive:
            self._archive.close()


def check_expansion(archive: Path, members: Sequence[zipfile.ZipInfo]) -> None:
    """By the sizes that the zip declares: zipfile reads no more than those."""
    for member in members:
        if member.file_size > MAX_MEMBER_BYTES:
            raise InputError(
                f"{archive / member.filename} expands to over {MAX_MEMBER_BYTES >> 20} MiB. "
                "Unpack the archive yourself."
            )
    total = sum(member.file_size for member in members)
    if total > min(MAX_ARCHIVE_BYTES, max(MAX_MEMBER_BYTES, MAX_EXPANSION * archive.stat().st_size)):
        raise InputError(
            f"{archive} expands to {total / 2**30:,.1f} GiB. The limit is {MAX_EXPANSION} times its size, "
            f"and {MAX_ARCHIVE_BYTES >> 30} GiB. Unpack it yourself."
        )


def _member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & UTF_8_FLAG:  # macOS and Info-ZIP write UTF-8 without saying so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return PurePosixPath(name.replace("\\", "/")).as_posix().lstrip("/")


def walk(folder: Path, depth: float = inf, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Follows symbolic links, but not round in a circle. With a `depth`, it is only a search, which nothing stops."""
    real = folder.resolve()
    if real in above or depth < 0 or (depth < inf and not os.access(folder, os.R_OK | os.X_OK)):
        return
    with os.scandir(folder) as entries:
        for entry in (entry for entry in entries if not _is_hidden(entry.name)):
            if entry.is_dir():
                yield from (f"{entry.name}/{name}" for name in walk(folder / entry.name, depth - 1, above | {real}))
            elif entry.is_file() or not Path(entry.path).exists():  # a broken link is named when it is read
                yield entry.name
            elif depth == inf:
                warnings.warn(f"{entry.path} is a pipe or a device, and is left out.", stacklevel=2)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
