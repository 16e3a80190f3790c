"""Risk taken apart by head and patch."""
