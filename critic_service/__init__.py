"""The critic: scores the novelty of each frame."""
