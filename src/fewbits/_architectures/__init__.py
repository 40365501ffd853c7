"""What fewbits knows about each model family."""
