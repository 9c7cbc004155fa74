"""One file for each kind of score. `scoring/registry.py` lists them."""
