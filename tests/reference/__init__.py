"""Slow, obvious definitions that every backend must match. They share no code with fewbits."""
