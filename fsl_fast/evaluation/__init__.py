"""From episodes or a test set to a result."""
