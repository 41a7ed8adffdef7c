"""The published tables, trained and measured again."""
