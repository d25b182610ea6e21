"""Rewriting and analysing modules. It knows platforms by name, and no device."""
