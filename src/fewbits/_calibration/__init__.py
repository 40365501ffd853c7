"""Better quantized weights, from what a model does on text. All of this needs torch."""
