"""Persistent storage: run directories, checkpoints and studies."""
