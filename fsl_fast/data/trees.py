"""A folder or a zip, as a list of files."""

import os
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from fsl_fast.errors import InputError

LARGEST_MEMBER = 1 << 29  # bytes that one file of a zip may expand to


class Tree:
    """`names` are sorted paths below the root, with forward slashes, and without what systems and editors hide."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._archive: zipfile.ZipFile | None = None
        self._members: dict[str, zipfile.ZipInfo] = {}
        if root.is_dir():
            names = [path.relative_to(root).as_posix() for path in _walk(root, frozenset())]
        else:
            try:
                self._archive = zipfile.ZipFile(root)
            except zipfile.BadZipFile as error:
                raise InputError(f"{root} is not a whole zip archive. Fetch or pack it again.") from error
            files = (member for member in self._archive.infolist() if not member.is_dir())
            self._members = {PurePosixPath(member.filename.replace("\\", "/")).as_posix(): member for member in files}
            names = list(self._members)
        self.names = sorted(name for name in names if not any(map(_is_hidden, name.split("/"))))

    def read(self, name: str) -> bytes:
        if self._archive is None:
            return (self.root / name).read_bytes()
        if self._members[name].file_size > LARGEST_MEMBER:
            raise InputError(
                f"{self.describe(name)} expands to over {LARGEST_MEMBER >> 20} MiB. Unpack the zip yourself."
            )
        try:
            return self._archive.read(self._members[name])
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(f"{self.describe(name)} cannot be unpacked: {error}") from error

    def describe(self, name: str) -> str:
        return str(self.root / name) if self._archive is None else f"{name} in {self.root}"

    def files(self) -> list[Path]:
        """Those on disk whose change would change the content."""
        return [self.root] if self._archive else [path for name in self.names if (path := self.root / name).exists()]

    def close(self) -> None:
        if self._archive:
            self._archive.close()


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows symbolic links, but not round in a circle."""
    real = folder.resolve()
    if real in above:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                yield folder / entry.name
            elif not _is_hidden(entry.name):
                yield from _walk(folder / entry.name, above | {real})


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")
