"""Fixes that depend on the run's framework or settings, so that the user gets only advice that works there.

If it is not known whether gradients are clipped, no fix is given that clipping would break.
"""

from lightning_steptime.record.schema import Settings

_STRATEGIES_WITH_SPARSE_GRADIENTS = ("SingleDeviceStrategy", "DDPStrategy", "single device", "DistributedDataParallel")


def in_users_terms(settings: Settings, *, lightning: str, plain: str, transformers: str = "") -> str:
    """Return the text for the run's framework. Fabric and Accelerate leave the loop to the user, and count as plain."""
    framework = settings.get("framework", "lightning")
    return {"lightning": lightning, "transformers": transformers or plain}.get(framework, plain)


def loader_option(settings: Settings, name: str) -> str:
    """Return a DataLoader's option by the name under which the user sets it."""
    return in_users_terms(settings, lightning=name, plain=name, transformers=f"dataloader_{name}")


def optimizers_to_fuse(settings: Settings) -> list[str]:
    """Return the optimizers that could take ``fused=True`` and do not.

    There are none if Lightning clips gradients under mixed precision, since it refuses that with a fused optimizer.
    """
    is_lightning = settings.get("framework", "lightning") == "lightning"
    if is_lightning and settings.get("precision", "").endswith("-mixed") and settings.get("clips_gradients", True):
        return []
    return settings.get("unfused_optimizers", [])


def fusing_fix(settings: Settings) -> str:
    """Return the advice to fuse the optimizers, without a full stop."""
    fix = f"Pass fused=True to {' and '.join(optimizers_to_fuse(settings))}"
    return in_users_terms(settings, lightning=fix, plain=fix, transformers='Set optim="adamw_torch_fused"')


def accumulation(settings: Settings) -> str:
    """Return what the run's framework calls gradient accumulation."""
    return in_users_terms(
        settings,
        lightning="accumulate_grad_batches",
        transformers="gradient_accumulation_steps",
        plain="gradient accumulation",
    )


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
