"""Classifying a user's own images: what `predict`, `fit`, `embed` and `FewShotClassifier` share."""
