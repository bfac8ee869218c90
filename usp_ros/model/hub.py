"""Fetching a checkpoint from the Hugging Face hub, once."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

_log = logging.getLogger(__name__)
_DESCRIPTIONS = ("config.json", "preprocessor_config.json")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_REPORT_SECONDS = 3.0


def fetch(name: str) -> Path | None:
    """The folder with its files; None if its weights are in shards, which are left to transformers.

    Given a name whose weights are a .bin, transformers would also fetch a converted copy. And a model that is
    already here is not asked about again, so a vehicle's weights never change under its saved states.
    """
    # Each is a path, None if unknown, or a mark that the model has no such file.
    config, processor, *weights = (try_to_load_from_cache(name, file) for file in (*_DESCRIPTIONS, *_WEIGHTS))
    if isinstance(config, str) and processor is not None and any(isinstance(file, str) for file in weights):
        return Path(config).parent
    for file in _DESCRIPTIONS:
        _download(name, file)
    with _reporting(name):
        return next((folder for file in _WEIGHTS if (folder := _download(name, file))), None)


def _download(name: str, file: str) -> Path | None:
    try:
        return Path(hf_hub_download(name, file)).parent
    except LocalEntryNotFoundError:  # the hub did not answer
        raise
    except EntryNotFoundError:
        return None


@contextmanager
def _reporting(name: str) -> Iterator[None]:
    """In lines of the log, as a launch shows no progress bar."""
    blobs, done = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs"), threading.Event()

    def report() -> None:
        while not done.wait(_REPORT_SECONDS):
            with suppress(OSError):  # a finished file is renamed
                _log.info("downloaded %.0f MB of %s", sum(file.stat().st_size for file in blobs.iterdir()) / 1e6, name)

    _log.info("downloading %s to %s", name, blobs.parent)
    threading.Thread(target=report, name="download", daemon=True).start()
    try:
        yield
    finally:
        done.set()
