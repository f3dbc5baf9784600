"""The draft of a job that only scores a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.console import Console
from torch import Tensor, nn

from meshwright.conf.compose import validate
from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config, DataConfig, listed
from meshwright.models.family import ModelSource, initial_regions
from meshwright.models.recipes import Region, Shape
from meshwright.models.transformers.classes import shipped_class
from meshwright.trainer.checkpoints.agreement import model_faults
from meshwright.trainer.checkpoints.manifest import Checkpoint
from meshwright.trainer.data.corpus import load_corpus
from meshwright.trainer.data.dataset import Dataset
from meshwright.trainer.data.findings import data_notices
from meshwright.trainer.job.job import Draft, resumed_tokenizer
from meshwright.trainer.job.model import described, open_model, with_weights


@dataclass(frozen=True)
class _Frozen:
    """A plan that trains nothing holds no gradients and no optimizer state, and its ranks only validate."""

    model: ModelSource

    def skeleton(self) -> nn.Module:
        return self.model.skeleton().requires_grad_(False)

    def initial_weight(self, name: str, shape: Shape) -> Tensor:
        return self.model.initial_weight(name, shape)

    def initial_regions(self, name: str, shape: Shape, regions: Sequence[Region]) -> list[Tensor]:
        return initial_regions(self.model, name, shape, regions)


def draft_for_scoring(config: Config, console: Console, start: Checkpoint | None) -> Draft:
    """Its validation data is that of a run with this config, or all of the data if such a run would have none."""
    notices: list[str] = []
    config = config if start is None else _filled_from(start, config)
    config = config.replace(model=described(config.model, start, notices.append))
    data = config.data
    if data.val_path is not None:  # the training files need not be at hand
        data = data.replace(path=listed(data.val_path)[0], mix=())
    saved = start.manifest if start else None
    reading = (
        saved.data.reading
        if saved and saved.settings["data.path"] == config.model_dump(mode="json")["data"]["path"]
        else None
    )
    reading = reading and reading.model_copy(update={"held_out": listed(data.val_path)})
    corpus = load_corpus(data, config.model.source, console, resumed_tokenizer(config, start), reading)
    model = with_weights(open_model(config, corpus, start), start)
    config = model.config
    if start is not None and (faults := model_faults(start, config)):
        raise ConfigError(f"The checkpoint {start.path} holds another model: {'; '.join(faults)}. Leave those unset.")
    if not (data.val_path or data.val_fraction):
        corpus = replace(corpus, held_out=corpus.sources)
    split = Dataset.split(corpus, config.data.replace(mix=data.mix), config.train)
    if not any(samples.samples and samples.counted().any() for samples in split.validation_sets.values()):
        raise ConfigError(f"The end of {data.label} has no token that counts. Set data.val_fraction=0 to score all.")
    notices += (*model.notices, *corpus.notices, *data_notices(replace(split, sources=()), range(0)))
    return Draft(config, _Frozen(model.source), split, base=model.base, notices=(*notices,), start=start)


def _filled_from(start: Checkpoint, config: Config) -> Config:
    """What is left at its default is as the run had it. A model's own code must still be named."""
    saved, usual = start.manifest, Config()
    if config.model == usual.model:
        if saved.model.target is not None and shipped_class(saved.model) is None:
            raise ConfigError(
                f"The checkpoint {start.path} holds a {saved.model.target}, and code that a checkpoint names is never "
                "run. Repeat the run's model settings."
            )
        config = config.replace(model=saved.model)
    theirs = {key: saved.settings[f"data.{key}"] for key in DataConfig.model_fields if f"data.{key}" in saved.settings}
    if config.data.path or config.data.mix or config.data.val_path:
        theirs = {key: theirs.get(key) for key in ("tokenizer", "seq_len")}
    given = {key: value for key, value in config.data if value != getattr(usual.data, key)}
    return config.replace(data=validate(DataConfig, theirs | given, "data."))
