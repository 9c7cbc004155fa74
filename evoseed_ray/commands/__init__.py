"""What the command line and the Python functions do, with one file for each command."""
