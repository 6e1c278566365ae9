"""Fixes that some settings refuse, and so are given only where they run.

A record of an earlier release does not say whether gradients are clipped, so it gets neither fix where that matters.
"""

from lightning_steptime.record.schema import Settings

_STRATEGIES_WITH_SPARSE_GRADIENTS = ("SingleDeviceStrategy", "DDPStrategy")


def optimizers_to_fuse(settings: Settings) -> list[str]:
    """Return the optimizers that can take ``fused=True``. Under mixed precision Lightning refuses to clip for them."""
    if settings.get("precision", "").endswith("-mixed") and settings.get("clips_gradients", True):
        return []
    return settings.get("unfused_optimizers", [])


def dense_gradient_fix(settings: Settings) -> str:
    """Return the advice for a large embedding of which a step uses few rows."""
    smaller = "Make the table smaller, by dropping or hashing rare ids, or freeze it."
    if "nccl" in settings.get("backend", "") or settings.get("strategy") not in _STRATEGIES_WITH_SPARSE_GRADIENTS:
        return f"{smaller} These ranks cannot exchange sparse gradients."
    if settings.get("clips_gradients", True):
        return f"{smaller} Sparse gradients would be cheaper still, but they cannot be clipped."
    return (
        "Pass sparse=True to the Embedding, and change its optimizer to SparseAdam, Adagrad or SGD, without weight "
        "decay. Adam and AdamW refuse sparse gradients, and SparseAdam refuses dense ones."
    )
