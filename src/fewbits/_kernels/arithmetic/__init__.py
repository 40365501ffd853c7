"""What the formats, laws and losses compute, written once on `Vector`s and traced into every backend's kernels.

Nothing here touches memory. That every backend runs these same operations is why their results agree to the bit.
"""
