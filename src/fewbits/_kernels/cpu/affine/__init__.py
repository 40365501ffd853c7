"""Kernels for MLX's affine formats, in which a code stands for `scale * code + bias`.

A record holds one block: its codes as a little-endian stream of bits, and then its scale and its bias.
The search for those two is that of ggml's unsigned types, which have the same kind of line.
"""
