"""Ways to run a function of tensors faster: in ONNX Runtime on a CPU, or as a CUDA graph. They know no RL."""

from sb3_double_dueling.backends.accelerator import (
    Accelerator,
    Backend,
    EagerFallbackWarning,
    has_bfloat16,
    training_here,
)

__all__ = ["Accelerator", "Backend", "EagerFallbackWarning", "has_bfloat16", "training_here"]
