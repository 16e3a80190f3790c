"""Sampling, the Cox loss, the training loop, ensembles and the model file."""
