"""Extraction, and bags on disk: ours and other toolkits'."""
