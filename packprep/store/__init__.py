"""Plans on disk, corpora with random access, and the rules for tokens and masks."""
