"""Stepping environments, and measuring their episodes."""
