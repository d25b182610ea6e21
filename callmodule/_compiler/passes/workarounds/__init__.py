"""Rewrites that keep a static module clear of bugs in XLA. `_xla/releases.py` says which release needs which."""
