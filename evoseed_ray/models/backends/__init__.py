"""Runs models on a device. Only this package knows how a CPU and a GPU differ, and it never changes a model."""
