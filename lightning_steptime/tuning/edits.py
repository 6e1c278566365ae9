"""Tells the user what to change in the script, and at which line, to get the settings that `tune` found faster.

A setting becomes either an argument to an object that the script makes, or a new statement. The lines come from the
baseline, a run of the unchanged script that noted where each loader, optimizer, Trainer and TrainingArguments was made.
For example, ``{"num_workers": 4, "pin_memory": True, "num_threads": 2}`` gives these locations and changes:

    train.py:12   pass num_workers=4, pin_memory=True to the DataLoader
    train.py:20   before this line, add torch.set_num_threads(2)
"""

from collections import defaultdict

from lightning_steptime.tuning.results import Measurement, Place, Settings, Value
from lightning_steptime.tuning.settings import SETTINGS

_TORCH_STATEMENTS = {
    "num_threads": "torch.set_num_threads({!r})",
    "matmul_precision": "torch.set_float32_matmul_precision({!r})",
    "cudnn_benchmark": "torch.backends.cudnn.benchmark = {!r}",
}
_OBJECT_NAMES = {
    "loader": "the DataLoader",
    "optimizer": "the optimizer",
    "trainer": "the Trainer",
    "arguments": "TrainingArguments",
}
_SHOWN_PLACES = 4


def edits(settings: Settings, baseline: Measurement) -> list[dict[str, str | None]]:
    """Return the edits, each with the ``location`` of its line if it has one, and the ``change`` to make there."""
    arguments_by_kind: dict[str, list[str]] = defaultdict(list)
    statements = []
    for name, value in settings.items():
        if argument := _as_argument(name, value, baseline):
            kind, text = argument
            arguments_by_kind[kind].append(text)
        else:
            statements.append(_as_statement(name, value, baseline))
    located: list[dict[str, str | None]] = []
    unlocated: list[dict[str, str | None]] = []
    for kind, arguments in arguments_by_kind.items():
        change = f"pass {', '.join(arguments)} to {_OBJECT_NAMES[kind]}"
        places = _places_to_edit(kind, settings, baseline)
        for place in places:
            via_library = f", which {place.through} makes for this line" if place.through else ""
            located.append({"location": place.location, "change": change + via_library})
        if not places:
            unlocated.insert(0, {"location": None, "change": change})
    return [*located, *unlocated, *statements]


def _places_to_edit(kind: str, settings: Settings, baseline: Measurement) -> list[Place]:
    """Return the user's lines that make this kind of object, and so should get the new arguments."""
    places = baseline.places.get(kind, [])
    # A "stream" is a loader of an IterableDataset. It must not get more workers, since each could repeat all its data.
    if kind == "loader" and not settings.get("num_workers"):
        places = places + baseline.places.get("stream", [])
    # `through` names the library, such as timm, that makes the object for the user's line. Prefer lines that make it
    # directly: a framework may make a second loader from the user's, and then only the first needs the edit.
    direct = [place for place in places if not place.through]
    return (direct or places)[:_SHOWN_PLACES]


def _as_argument(name: str, value: Value, baseline: Measurement) -> tuple[str, str] | None:
    """Return the kind of object that takes the setting as an argument, and that argument's text, or None."""
    owner = SETTINGS[name].owner  # what the setting applies to: "loader", "optimizer", "model" or "torch"
    # Hugging Face's Trainer makes the loaders and the optimizer itself, from its TrainingArguments.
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
    if name == "num_workers" and not value:  # a DataLoader without workers rejects the other two arguments
        return owner, "num_workers=0, and neither persistent_workers nor prefetch_factor,"
    return (owner, f"{name}={value}") if owner in ("loader", "optimizer") else None


def _as_statement(name: str, value: Value, baseline: Measurement) -> dict[str, str | None]:
    """Return an edit that is a line of its own. It goes before the Trainer or optimizer, where the model exists."""
    # Lightning calls `training_step` and not the module itself, so compiling the whole module could have no effect.
    model = "each submodule that training_step calls" if baseline.framework == "lightning" else f"the {baseline.model}"
    if name in _TORCH_STATEMENTS:
        change = f"before this line, add {_TORCH_STATEMENTS[name].format(value)}"
    elif name == "channels_last":
        change = f"before this line, call .to(memory_format=torch.channels_last) on the {baseline.model}"
    elif name == "compile":
        change = f"before this line, call .compile() on {model}"
    elif value == "32-true":  # only the setting `precision` is left
        return {"location": None, "change": "remove torch.autocast, or the mixed precision that turns it on"}
    else:  # "bf16-mixed"
        autocast = f'torch.autocast("{"cuda" if baseline.is_on_gpu else "cpu"}", torch.bfloat16)'
        return {"location": None, "change": f"call {model} inside `with {autocast}:`"}
    places = baseline.places.get("trainer") or baseline.places.get("optimizer")
    return {"location": places[0].location if places else None, "change": change}
