"""One HTML page, which needs no network, to look at a result."""
