"""The second pass over stored images. `runner` and `verification` drive it; the rest runs on the workers."""
