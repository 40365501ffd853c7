"""Backends: loops over ready buffers. They never validate, and never allocate a result."""
