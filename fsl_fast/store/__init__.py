"""Stored embeddings, and the embedding cache."""
