"""`meshwright export`."""

import json
import shutil
import tempfile
from pathlib import Path

from rich.console import Console
from safetensors import SafetensorError
from safetensors.torch import save_file

from meshwright.conf.errors import ConfigError, RunError
from meshwright.models.families import family_of
from meshwright.trainer.checkpoints.model import SavedModel


def export(checkpoint: str | Path, folder: str | Path, tokenizer: str | None, console: Console) -> Path:
    target = Path(folder).expanduser()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(
            f"{folder} exists and is not an empty folder. Choose another, so that nothing is overwritten."
        )
    model = SavedModel.find(checkpoint, tokenizer, lambda message: console.print(message, soft_wrap=True))
    config = model.checkpoint.manifest.model
    described, weights = family_of(config, trusted=False).export(config, model.weights(), model.end_of_text_id)
    texts = {"config.json": json.dumps(described, indent=2)}
    if model.tokenizer is not None:
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # which takes tokenizer.json as it is
            "model_input_names": ["input_ids", "attention_mask"],
            "model_max_length": config.n_positions,
            "clean_up_tokenization_spaces": False,
            "bos_token": model.tokenizer.end_of_text,
            "eos_token": model.tokenizer.end_of_text,
        }
        texts |= {"tokenizer.json": model.tokenizer.definition, "tokenizer_config.json": json.dumps(settings, indent=2)}
    try:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target) as name:  # a failed export leaves no half of a model
            scratch = Path(name)
            for filename, text in texts.items():
                (scratch / filename).write_bytes(text.encode())
            save_file(dict(weights), scratch / "model.safetensors", {"format": "pt"})
            shutil.copymode(scratch / "config.json", scratch / "model.safetensors")  # it is written for its owner alone
            for path in list(scratch.iterdir()):
                path.rename(target / path.name)
    except (OSError, SafetensorError) as error:
        raise RunError(f"{folder} cannot be written: {error}.") from error
    console.print(f"Exported step {model.checkpoint.step} to {target}.", soft_wrap=True)
    if model.tokenizer is None:
        console.print("The run trained on token ids, so there is no tokenizer. --tokenizer adds one.", soft_wrap=True)
    return target
