"""Training an encoder's last blocks together with each model."""
