"""Plain data and small rules that every other package uses."""
