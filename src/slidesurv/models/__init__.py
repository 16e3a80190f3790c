"""Bag to risk: one module and one file per method."""
