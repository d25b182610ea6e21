"""Padding calls up to a few sizes, so that few compiles serve many shapes, and merging calls row by row."""
