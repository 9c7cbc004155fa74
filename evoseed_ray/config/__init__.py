"""Reads a job and validates it."""
