"""Runs many attacks together on one device, and enforces the rules of each."""
