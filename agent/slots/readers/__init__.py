"""The built-in slot readers."""
