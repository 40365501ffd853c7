"""ggml's lattice types, IQ1_S to IQ3_S, in which a group of values is rounded together to an entry of a grid.

Between packing and unpacking each value has a code of its own, as in the other types, so they share tiles and panels.
"""
