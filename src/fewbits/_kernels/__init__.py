"""The CPU, Triton and Metal kernels: loops over ready buffers. They never validate, and never allocate a result."""
