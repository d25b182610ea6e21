"""Running a program: devices, weights, executables, and the stores that keep them."""
