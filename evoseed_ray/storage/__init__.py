"""The run folder: its files, its tables and its format."""
