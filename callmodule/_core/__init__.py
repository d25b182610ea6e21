"""Plain data: sizes, dtypes, trees, signatures and programs. Nothing here imports jaxlib."""
