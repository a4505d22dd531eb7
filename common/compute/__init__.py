"""Devices, precision and the optimiser."""
