"""Kernels for ggml's block types. A vector's lanes are `LANES` blocks, which are called a tile here.

    values <-> tiles of float32 <-> tiles of numbers <-> records
         tiles.py      search.py, decoding.py    packing.py

Nothing is fused or summed across lanes, so every processor chooses the same codes.
"""
