"""Records the hyperparameters that tell one run of a sweep from another.

A run's record gets shared, so anything that might be a secret is left out.
"""

import math
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from lightning_steptime.lightning import internals
from lightning_steptime.lightning.probes.trainer_probe import TrainerProbe
from lightning_steptime.record.schema import SettingFacts

Value = bool | int | float | str


_MAX_COUNT = 200
_MAX_NAME_LENGTH = 100
_MAX_DEPTH = 4
_MAX_WIDTH = 500

# A string is stored only if it reads as a few words, such as `bert-base-uncased`, `AdamW`, `resnet50` or `16-mixed`.
_MAX_TEXT_LENGTH = 24
# The four forms match `adam`, `SGD`, `AdamW` and `ReLU`. A word may have digits around it, or be a short number.
_LETTERS = r"[a-z]{1,14}|[A-Z]{1,7}|([A-Z][a-z]{2,13}){1,3}[A-Z]{0,3}|[A-Z][a-z][A-Z]{0,2}"
_WORD = rf"(\d{{0,3}}({_LETTERS})(\d{{1,3}}[A-Za-z]?)?|\d{{1,4}})"
_HARMLESS_TEXT = re.compile(rf"({_WORD}([-_.]{_WORD}){{0,2}})?", re.ASCII)
# A secret could also be a dictionary's key, so a name is dropped if one of its words is as long as an API key.
_HARMLESS_NAME = re.compile(r"[^\W_]{0,24}([-_./ ][^\W_]{0,24})*")

_SECRET_NAME = re.compile(
    "secret|passw|passphrase|credential|apikey|accesskey|privatekey|authoriz|bearer|cookie|webhook|connectionstring"
)
# These words also occur in harmless names, such as `key_dim`. So a number is dropped only if its name ends with one,
# and a string if its name has one anywhere.
_SECRET_WORD = re.compile(r"\w*(token|key)|o?auth\w{0,2}|creds?|pwd?|pass|pat|pin|otp|salt|login|dsn|sig(nature)?")


class Hyperparameters(TrainerProbe):
    """Records on rank 0 the plain values among the module's and the DataModule's ``hparams``."""

    name = "the record of hyperparameters"

    def on_setup(self) -> None:
        self._facts: SettingFacts = {}
        # Read them now, in case the run fails early, and again at the start, since `setup` or a tuner may change them.
        self.on_start()

    def on_start(self) -> None:
        if self.loop.rank == 0:
            owners: tuple[Any, ...] = (getattr(self.trainer, "datamodule", None), self.loop.model())
            found = dict(pair for owner in owners if _may_be_logged(owner) for pair in _flattened("", owner.hparams))
            self._facts = {"hparams": dict(islice(found.items(), _MAX_COUNT))}

    def facts(self) -> SettingFacts:
        return self._facts


def _may_be_logged(owner: object) -> bool:
    """Tell whether the owner has ``hparams``, and has not called ``save_hyperparameters(logger=False)``."""
    has_opted_out = hasattr(owner, internals.SAVED_HPARAMS) and not internals.LOGS_HPARAMS.of(owner)
    return hasattr(owner, "hparams") and not has_opted_out


def _flattened(name: str, value: object, depth: int = 0) -> Iterator[tuple[str, Value]]:
    """Yield the values that are safe to record, with dotted names for those in nested dictionaries."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(value, omegaconf.DictConfig):  # reading a value would run its resolvers
        value = omegaconf.OmegaConf.to_container(value, resolve=False)
    if isinstance(value, Namespace):
        value = vars(value)
    if isinstance(value, dict):
        if depth < _MAX_DEPTH and len(value) <= _MAX_WIDTH:  # a wider one is data, such as a vocabulary
            for key, inner in list(value.items()):
                if isinstance(key, str):
                    yield from _flattened(f"{name}.{key}" if name else key, inner, depth + 1)
    elif (plain := _plain(value)) is not None and _is_harmless_name(name) and not _names_a_secret(name, plain):
        yield name, plain


def _plain(value: object) -> Value | None:
    """Return a number, boolean or harmless string as strict JSON can hold it, and None for anything else."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        text = str.__str__(value)  # a plain `str`, whatever a subclass such as an enum would print
        return text if len(text) <= _MAX_TEXT_LENGTH and _HARMLESS_TEXT.fullmatch(text) else None
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, int) and abs(value) < 2**64:
        return value if isinstance(value, bool) else int(value)
    return None


def _is_harmless_name(name: str) -> bool:
    return len(name) <= _MAX_NAME_LENGTH and bool(_HARMLESS_NAME.fullmatch(name))


def _names_a_secret(name: str, value: Value) -> bool:
    # "hfAPIKey" and "hf_api_key" both give hf, api and key.
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    if _SECRET_NAME.search("".join(words)):
        return True
    if not isinstance(value, str):
        return bool(words and _SECRET_WORD.fullmatch(words[-1]))
    return any(_SECRET_WORD.fullmatch(form) for word in words for form in (word, word.removesuffix("s")))
