"""Runs attacks and other tasks on workers, in this process or on a Ray cluster."""
