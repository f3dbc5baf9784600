"""The files of a pretrained model's weights."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from meshwright.conf.errors import ConfigError
from meshwright.models.hub import find_file, read_json, require_file


def stored_tensors(source: str) -> dict[str, tuple[Path, tuple[int, ...]]]:
    """Each stored tensor's file and shape."""
    found = {}
    for path in _weight_files(source):
        try:
            with safe_open(path, "pt") as stored:
                for key in stored.keys():  # noqa: SIM118 (not a dict)
                    found[key] = (path, tuple(stored.get_slice(key).get_shape()))
        except SafetensorError as error:
            raise ConfigError(f"model.pretrained={source}: {path} is damaged ({error}). Fetch it again.") from error
    return found


def _weight_files(source: str) -> list[Path]:
    key, advice = "model.pretrained", "Save the model in the safetensors format."
    single = "model.safetensors"
    if (path := find_file(key, source, single)) is not None:
        return [path]
    index = find_file(key, source, f"{single}.index.json")
    names = [single] if index is None else sorted(set(read_json(key, index)["weight_map"].values()))
    return [require_file(key, source, name, advice) for name in names]
