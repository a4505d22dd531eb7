"""Auxiliary losses, one per module. They work with every method."""
