"""Outcomes, and which slide is whose."""
