"""Finding the modules that fusion folded into an earlier one, such as the norm and the ReLU after a convolution."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

#: A module's name, and which of its calls this is.
Call = tuple[str, int]

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Fusions:
    """Fusing leaves an Identity, or nothing, in a module's place. Its work moved to the module that fed it.

    `partners` has, under each reference module's name, its counterpart in the other model or None.
    """

    def __init__(self, modules: Mapping[str, nn.Module], partners: Mapping[str, nn.Module | None]) -> None:
        self._modules = modules
        self._partners = partners
        self._leaves = {name for name, module in modules.items() if next(module.children(), None) is None}
        #: The modules that may have been folded away.
        self.gone = {
            name
            for name in self._leaves
            if isinstance(partners[name], nn.Identity | None) and not isinstance(modules[name], nn.Identity)
        }
        #: For each tensor, the call that makes it in the other model.
        self._makers: Any = WeakIdKeyDictionary()

    def host_of(self, call: Call, arguments: tuple[Any, ...], output: Any) -> Call | None:
        """Note a reference module's call. If the other model does this work in an earlier module, return that call."""
        name, _ = call
        if not self.gone or name not in self._leaves or not isinstance(output, torch.Tensor):
            return None
        host = None
        if name in self.gone and arguments and isinstance(arguments[0], torch.Tensor):
            feeder = self._makers.get(arguments[0])
            if feeder is not None and self._could_hold(feeder[0], name):
                host = feeder
        is_passed_on = isinstance(self._modules[name], nn.Identity) and output in self._makers
        if not is_passed_on:
            self._makers[output] = host or call
        return host

    def _could_hold(self, host: str, guest: str) -> bool:
        """A fused activation must appear in the host's class name, as in ConvReLU2d. A dropped one is a real error."""
        partner = self._partners[host]
        module = self._modules[guest]
        if partner is None or host in self.gone:
            return False
        if isinstance(module, _NORMS):
            return hasattr(self._modules[host], "weight")
        return type(module).__name__.lower() in type(partner).__name__.lower()
