"""The public functions and classes, and the tools that are built on the runtime."""
