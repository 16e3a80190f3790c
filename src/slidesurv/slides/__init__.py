"""A slide file to tissue patches at a physical scale."""
