"""Files: reading models and arrays, and writing them again."""
