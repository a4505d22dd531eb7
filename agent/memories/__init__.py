"""The built-in memories, which common/config/methods.py lists."""
