"""Facts that are proved about a module without changing it."""
