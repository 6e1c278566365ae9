"""Describes the edits to the user's script that would apply the tuned settings.

The baseline is a measurement of the unchanged script. Its places are the lines that make a loader or an optimizer.
"""

from collections import defaultdict

from lightning_steptime.tuning.results import Measurement, Settings, Value
from lightning_steptime.tuning.settings import SETTINGS

_SWITCHES = {
    "num_threads": "torch.set_num_threads({!r})",
    "matmul_precision": "torch.set_float32_matmul_precision({!r})",
    "cudnn_benchmark": "torch.backends.cudnn.benchmark = {!r}",
}
_MADE = {
    "loader": "the DataLoader",
    "optimizer": "the optimizer",
    "trainer": "the Trainer",
    "arguments": "TrainingArguments",
}
_SHOWN_PLACES = 4


def edits(settings: Settings, baseline: Measurement) -> list[dict[str, str | None]]:
    """Return the edits, each with the ``location`` of its line if it has one, and the ``change`` to make there."""
    arguments: dict[str, list[str]] = defaultdict(list)
    found: list[dict[str, str | None]] = []
    for name, value in settings.items():
        if argument := _as_argument(name, value, baseline):
            arguments[argument[0]].append(argument[1])
        else:
            found.append(_as_statement(name, value, baseline))
    with_places = []
    for owner, given in arguments.items():
        places = baseline.places.get(owner, [])
        if owner == "loader" and "num_workers" not in settings:  # a stream never gets more workers
            places = places + baseline.places.get("stream", [])
        own = [place for place in places if not place.through]  # a framework may make a second loader from the first
        change = f"pass {', '.join(given)} to {_MADE[owner]}"
        for place in (own or places)[:_SHOWN_PLACES]:
            through = f", which {place.through} makes for this line" if place.through else ""
            with_places.append({"location": place.location, "change": change + through})
        if not places:
            found.insert(0, {"location": None, "change": change})
    return [*with_places, *found]  # type: ignore[list-item]


def _as_argument(name: str, value: Value, baseline: Measurement) -> tuple[str, str] | None:
    """Return the kind of object that takes the setting as an argument, and that argument's text, or None."""
    owner = SETTINGS[name].owner
    if baseline.framework == "transformers" and owner != "torch" and name != "channels_last":
        special = {
            "fused": 'optim="adamw_torch_fused"',
            "precision": f"bf16={value == 'bf16-mixed'}",
            "compile": "torch_compile=True",
            "batch_size": f"per_device_train_batch_size={value}",
        }
        return "arguments", special.get(name, f"dataloader_{name}={value}")
    if name == "precision" and baseline.framework == "lightning":
        return "trainer", f'precision="{value}"'
    if name == "num_workers" and not value:
        return owner, "num_workers=0, and neither persistent_workers nor prefetch_factor,"
    return (owner, f"{name}={value}") if owner in ("loader", "optimizer") else None


def _as_statement(name: str, value: Value, baseline: Measurement) -> dict[str, str | None]:
    """Return an edit that is a line of its own. It goes before the optimizer is made, when the model exists."""
    model = "each submodule that training_step calls" if baseline.framework == "lightning" else f"the {baseline.model}"
    if name in _SWITCHES:
        change = f"before this line, add {_SWITCHES[name].format(value)}"
    elif name == "channels_last":
        change = f"before this line, call .to(memory_format=torch.channels_last) on the {baseline.model}"
    elif name == "compile":
        change = f"before this line, call .compile() on {model}"
    elif value == "32-true":
        return {"location": None, "change": "remove torch.autocast, or the mixed precision that turns it on"}
    else:
        autocast = f'torch.autocast("{"cuda" if baseline.is_on_gpu else "cpu"}", torch.bfloat16)'
        return {"location": None, "change": f"call {model} inside `with {autocast}:`"}
    places = baseline.places.get("trainer") or baseline.places.get("optimizer")
    return {"location": places[0].location if places else None, "change": change}
