"""`fslfast cache`."""

import json
from typing import Annotated

import typer
from rich.filesize import decimal

from fsl_cli.console import print_table, say
from fsl_cli.options import Json

Clear = Annotated[bool, typer.Option("--clear", help="Delete the cached embeddings and decoded data sets.")]


def cache(clear: Clear = False, as_json: Json = False) -> None:
    """Show what the caches hold, or clear them. FSLFAST_CACHE_LIMIT sets their size, and 0 turns them off."""
    from fsl_fast.store.caches import cache_usage, clear_caches

    freed = clear_caches() if clear else None
    usage = cache_usage()
    if as_json:
        print(json.dumps(usage | {"freed": freed}))
    elif freed is not None:
        left = f" {decimal(usage['size'])} is left: it is in use, or cannot be deleted." if usage["size"] else ""
        say(f"Freed {decimal(freed)}.{left}")
    else:
        rows = [
            (name, decimal(part["size"]), "yes" if part["limited"] else "no", part["folder"])
            for name, part in usage["parts"].items()
        ]
        print_table(("part", "size", "limited", "folder"), rows, right=1)
        limit = f"{decimal(usage['size'])} of {decimal(usage['limit'])} used" if usage["limit"] else "Caching is off"
        say(f"{limit}. FSLFAST_CACHE_LIMIT sets the limit.")
