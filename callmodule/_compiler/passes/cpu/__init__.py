"""The passes that hand a model on one CPU to our own kernels.

Some run before the weights are lifted, and change what is stored. The others run on a static module, and change how it
is computed. `layouts.stored` is how the first kind tells the second what it did.
"""
