"""Where executables and prepared programs are kept: in memory and on disk."""
