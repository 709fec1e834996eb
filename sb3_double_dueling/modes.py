"""Switching a network's modes without walking its modules each time."""

from torch import nn

from sb3_double_dueling.heads import NoisyLinear


class Modes:
    """Keeps a network in evaluation mode, except between a switch on and a switch off."""

    def __init__(self, net: nn.Module) -> None:
        self._net = net
        modules = list(net.modules())
        self._all = [vars(module) for module in modules]
        self._noisy = [vars(module) for module in modules if isinstance(module, NoisyLinear)]
        # An override of train() may do anything, such as keep a BatchNorm layer frozen.
        self._only_flags = all(
            type(module).train is nn.Module.train and "training" in vars(module) for module in modules
        )
        net.eval()

    def set_training(self, on: bool) -> None:
        if self._only_flags:
            for attributes in self._all:
                attributes["training"] = on
        else:
            self._net.train(on)

    def set_noise(self, on: bool) -> None:
        """Switch the noisy layers alone, leaving BatchNorm and Dropout as they are."""
        for attributes in self._noisy:
            attributes["training"] = on
