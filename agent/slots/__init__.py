"""The memory of `recall`: slots that every frame is written to, a reader, and an eviction policy."""
