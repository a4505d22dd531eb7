"""The data types of a run: spaces, frames, segments and episodes."""
