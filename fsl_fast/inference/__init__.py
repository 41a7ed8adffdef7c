"""From embeddings to probabilities, for episodes and for a classifier alike."""
