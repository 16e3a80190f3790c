"""Splits, nested cross-validation, comparisons, ablations and the study folder."""
