"""The modules that methods are built of, and that `condition` returns. They see embeddings only."""
