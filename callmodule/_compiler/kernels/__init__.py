"""Finding the ops that our CPU kernels can compute, and writing the calls.

Nothing here matches an exporter's spelling. `views` sees through reshapes, transposes, broadcasts and slices,
`formulas` turns any elementwise ops into one expression, and `programs` compiles that for the kernels to run.
"""
