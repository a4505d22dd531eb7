"""Adapters for other packages' environments and wrappers."""
