"""Decoding quantized weights: a file for each quantizer's layout."""
