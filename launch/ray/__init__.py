"""Actors on an existing Ray cluster."""
