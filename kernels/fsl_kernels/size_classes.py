"""The classes of size by which a GPU's tiles and its backend are chosen."""

FEW_QUERIES = 16
EPISODE_SCORES = 1 << 18


def size_of(queries: int, rows: int) -> str:
    """Name the class of an episode with these numbers of queries and support rows."""
    if queries <= FEW_QUERIES:
        return "few"
    return "episode" if queries * rows <= EPISODE_SCORES else "large"
