"""Frame encoders: one module per type of observation component, each with its own fast path."""
