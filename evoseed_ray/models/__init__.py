"""Generators and classifiers. `references` is light; the rest needs torch."""
