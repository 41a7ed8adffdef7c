"""From features to probabilities, for episodes and for a classifier alike."""
