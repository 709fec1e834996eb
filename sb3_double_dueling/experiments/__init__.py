"""Studies: many runs over seeds, and their reports."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sb3_double_dueling.experiments.ablation import ablate

__all__ = ["ablate"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that rebuilding a report does not wait for torch.
    if name != "ablate":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from sb3_double_dueling.experiments.ablation import ablate

    return ablate
