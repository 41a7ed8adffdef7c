"""The labelling page and the HTTP service."""
