"""The arithmetic of formats, samplers and losses, written once on `Vector`s and traced into every backend's kernels.

Nothing here touches memory. Every backend runs these same operations, so their results agree to the bit.
"""
