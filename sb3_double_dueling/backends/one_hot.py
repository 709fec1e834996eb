"""SB3 encodes Discrete observations with ``F.one_hot``, which can be neither traced nor mapped."""

from typing import Any

import torch as th
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class OneHotByComparing(TorchFunctionMode):
    """Torch's own reads the values to check them, and writes into a new tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.one_hot and (count := (kwargs or {}).get("num_classes", -1)) > 0:
            return (args[0].unsqueeze(-1) == th.arange(count, device=args[0].device)).long()
        return func(*args, **kwargs or {})
