"""Our own CPU kernels. `source/` is their C++, and `_compiler/kernels` decides what they compute."""
