"""The bodies of the ops that `torch.compile` supports.

A public op calls its body directly, or through `custom_ops` while it is being compiled. Both import it from here.
"""
