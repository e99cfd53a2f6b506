"""The parts of `AutoLinf`. docs/linf.md has the method."""
