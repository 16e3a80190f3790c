"""Survival statistics: arrays in, values out."""
