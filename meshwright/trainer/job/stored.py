"""Gives a run that goes on, or is scored, the settings that it had, under those that are named now.

What is learnt comes from the checkpoint, and how it is computed from the run folder's config.yaml. Every stored key
then counts as named, so no later default reaches the run.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from meshwright.conf import saved
from meshwright.conf.compose import validate
from meshwright.conf.deepspeed.keys import nested
from meshwright.conf.environment import resolved_references
from meshwright.conf.errors import ConfigError
from meshwright.conf.keys import ALTERNATIVES, NO_PART, NO_SOURCE
from meshwright.conf.layout import ParallelConfig
from meshwright.conf.schema import LEARNING_SECTIONS, Config
from meshwright.conf.secrets import REFERENCE
from meshwright.conf.spelling import preset_passes
from meshwright.conf.trees import dotted, leaves, overlaid, place_of, value_at
from meshwright.strategies.engines import ENGINES
from meshwright.strategies.ir.mesh import Mesh
from meshwright.strategies.passes.exact import is_fusion
from meshwright.trainer.checkpoints.agreement import takes_other_files
from meshwright.trainer.checkpoints.manifest import MANIFEST, Checkpoint
from meshwright.trainer.checkpoints.store import holds_checkpoint
from meshwright.trainer.job.devices import device_for, torchrun_ranks
from meshwright.trainer.job.gpu_passes import leaves_precision_open
from meshwright.trainer.job.manifest_settings import learning_settings, reveal

Values = dict[str, Any]

_OF_THE_LAYOUT = ("sharding", "sequence_parallel")  # passes
_AMP_TYPES = {"bfloat16": "bf16", "float16": "fp16"}
_OF_ONE_ATTEMPT = {"run": ("dir",), "checkpoint": ("resume", "may_change")}


def with_stored(config: Config, start: Checkpoint) -> Config:
    """With the checkpoint's model, data, train, optim and loss. Its manifest regains what was concealed in it."""
    folder = folder_of(start.path)
    config = _with_references_of(folder, reveal(start, config, folder))
    laid = _laid_over(config, _learning(config, learning_settings(start)), f"The checkpoint {start.path}")
    laid = _with_precision_of(start, laid)
    return with_room_for_other_data(laid, config, start) if takes_other_files(start, laid) else laid


def with_room_for_other_data(config: Config, given: Config, start: Checkpoint) -> Config:
    """A run that cut no record cuts none of other data either, so the length of its samples is settled again."""
    if start.manifest.data.keeps_records_whole and not given.data.names("seq_len"):
        return config.replace(data={"seq_len": None})
    return config


def with_saved_run(config: Config, under_torchrun: bool) -> Config:
    """With the layout, the passes and the like of the run that `checkpoint.resume` names."""
    resume, chosen = config.checkpoint.resume, config.run.dir
    named = chosen if resume == "auto" else resume
    if named is None or not (file := folder_of(Path(named).expanduser()) / saved.NAME).is_file():
        return config
    values = _read(file)
    stored = _engine_and_launcher(config, values)
    for section, keys in _OF_ONE_ATTEMPT.items():
        stored[section] = _without(values.get(section, {}), *keys)
    is_same_run = chosen is not None and Path(chosen).expanduser().resolve() == file.parent.resolve()
    stored["wandb"] = values.get("wandb", {}) if is_same_run else _without(values.get("wandb", {}), "name")
    if under_torchrun:  # which starts and restarts the ranks itself
        stored = _without(stored, "launcher") | {"run": _without(stored["run"], "max_restarts")}
    if not config.rules.names("mp") and "rules" in values:
        stored["rules"] = values["rules"]
    stored["callbacks"] = _without(values.get("callbacks", {}), *config.provenance.removed_callbacks)
    if not holds_checkpoint(file.parent):
        if _names_another_job(config, values):
            return config
        stored |= _learning(config, values)
    passes = values.get("passes", {})
    keeps_layout = not (config.parallel.model_fields_set or config.parallel.searched)
    if keeps_layout and not _has_ranks_for(config, values, stored, under_torchrun):
        if values.get("device") == "cpu" and config.device == "auto" and not under_torchrun:
            stored["device"] = "cpu"
        else:
            keeps_layout = False
    has_other_batch = config.train.names("global_batch_size", "records_per_step") and _changes_batch(config, values)
    if not keeps_layout:
        passes = _without(passes, *_OF_THE_LAYOUT)
    elif has_other_batch or config.has_pass("exact"):
        stored["parallel"] = _without(values.get("parallel", {}), "micro_batch_size")
    else:
        stored["parallel"] = values.get("parallel", {})
    config, stored["passes"] = _passes(_with_fusion_of(passes, config), passes)
    return _laid_over(config, resolved_references(stored), str(file), stored)


def _has_ranks_for(config: Config, values: Values, stored: Values, under_torchrun: bool) -> bool:
    """Whether the run's layout can run here."""
    ranks = Mesh.of(validate(ParallelConfig, resolved_references(values.get("parallel", {})), "parallel.")).size
    if under_torchrun:
        return ranks == torchrun_ranks()
    launcher = config.launcher if config.names("launcher") else stored.get("launcher")
    return device_for(config) == "cpu" or launcher == "threads" or ranks <= torch.cuda.device_count()


def _engine_and_launcher(config: Config, values: Values) -> Values:
    """DeepSpeed cannot run in threads, so naming either sets the other aside."""
    stored: Values = {}
    if "launcher" in values and ENGINES[config.engine].allows("launcher", values["launcher"]):
        stored["launcher"] = values["launcher"]
    is_same_engine = config.engine == values.get("engine") or not (
        config.names("engine") or config.launcher == "threads"
    )
    if "engine" in values and is_same_engine:
        stored["engine"] = values["engine"]
        stored["deepspeed"] = _without(values.get("deepspeed", {}), "config")  # its settings are among the others
    return stored


def with_saved_precision(config: Config, start: Checkpoint) -> Config:
    """For scoring, which takes any layout."""
    if not (file := folder_of(start.path) / saved.NAME).is_file():
        return _with_precision_of(start, config)
    values = _read(file)
    stored: Values = {"run": {"tf32": values.get("run", {}).get("tf32", False)}}
    config, stored["passes"] = _precision(config, values.get("passes", {}))
    return _laid_over(config, resolved_references(stored), str(file), stored)


def _precision(config: Config, passes: Values) -> tuple[Config, Values]:
    """The stored `amp`, unless a preset is picked that has its own say in the precision."""
    if config.provenance.preset not in (None, "fast"):
        return config, {}
    amp = {name: options for name, options in passes.items() if name == "amp"}
    is_new = config.has_pass("amp") and not amp
    return config.with_provenance(has_stored_precision=not is_new), _enabled_by(config.passes, amp)


def _with_precision_of(start: Checkpoint, config: Config) -> Config:
    """For a checkpoint that has left its run folder. The oldest ones do not say, and float32 was their default."""
    if config.provenance.has_stored_precision or not leaves_precision_open(config):
        return config
    if dtype := _AMP_TYPES.get(start.manifest.computed_in or ""):
        config = config.replace(passes=config.passes | {"amp": {"dtype": dtype}})
    return config.with_provenance(has_stored_precision=True)


def folder_of(path: Path) -> Path:
    """The run folder, given itself, its folder of checkpoints or one of those."""
    if (path / MANIFEST).exists():
        path = path.resolve().parent
    return path.parent if path.name == "checkpoints" and not (path / saved.NAME).exists() else path


def _read(file: Path) -> Values:
    values = saved.read_yaml(file)
    saved.refuse_directives(file, values)
    for name, section in values.items():
        entries = section.values() if name in ("passes", "callbacks") and isinstance(section, dict) else ()
        has_keys = name in Config.model_fields and not isinstance(getattr(Config(), name), str | tuple)
        if has_keys and not all(isinstance(each, dict) for each in (section, *entries)):
            raise ConfigError(f"{file} is damaged: {name} is not a section of settings.")
    return saved.relocated(values, file.parent)


def _learning(config: Config, values: Mapping[str, Any]) -> Values:
    """Of keys that stand for each other, a named one displaces the stored ones."""
    stored = {name: values[name] for name in LEARNING_SECTIONS if name in values}
    named = _named(config)
    for keys in ALTERNATIVES:
        if any(value_at(named, place_of(key)) is not None for key in keys):
            stored = nested(dict.fromkeys(keys[1:]), stored)
    if any(named.get("data", {}).get(key) for key in NO_SOURCE):
        keeps_dataset = config.data.dataset is not None and config.data.dataset == value_at(stored, ("data", "dataset"))
        stored["data"] = stored.get("data", {}) | NO_SOURCE | ({} if keeps_dataset else NO_PART)
    if config.model.target not in (None, value_at(stored, ("model", "_target_"))):  # so its settings do not apply
        stored = _without(stored, "model")
    return stored


def _names_another_job(config: Config, values: Mapping[str, Any]) -> bool:
    """What was settled for other data or another model is not kept, when there is nothing to go on from."""
    named, places = _named(config), [("model", "pretrained"), *(("data", key) for key in NO_SOURCE)]
    return any(value_at(named, place) and value_at(named, place) != value_at(values, place) for place in places)


def _changes_batch(config: Config, values: Mapping[str, Any]) -> bool:
    key = "records_per_step" if config.train.records_per_step else "global_batch_size"
    return bool(getattr(config.train, key) != value_at(values, ("train", key)))


def _passes(config: Config, stored: Values) -> tuple[Config, Values]:
    """The stored passes take the place of the default preset, and a picked one takes theirs."""
    config, amp = _precision(config, stored)
    if config.provenance.preset is not None:
        return config, amp
    usual = preset_passes("default")
    named = {name: x for name, x in config.passes.items() if name in config.typed_passes or x != usual.get(name)}
    for name, options in named.items():
        if options == {"enabled": False} and "_target_" in stored.get(name, {}):  # so its code need not be named
            stored, named = _without(stored, name), _without(named, name)
    return config.replace(passes=named).with_provenance(preset="none"), _enabled_by(named, stored)


def _with_fusion_of(stored: Values, config: Config) -> Config:
    """An exact run keeps its bits under any preset. One that does not say `fused` began without fused kernels."""
    then, now = stored.get("exact"), config.passes.get("exact")
    if then is None or not then.get("enabled", True):
        return config
    then.setdefault("fused", False)
    if now is None:
        return config
    fusions = {name: options for name, options in stored.items() if then["fused"] and is_fusion(name)}
    return config.replace(passes=fusions | config.passes | {"exact": {"fused": then["fused"]} | now})


def _enabled_by(named: Mapping[str, Any], stored: Values) -> Values:
    """Giving any option enables a pass."""
    return {name: _without(options, "enabled") if name in named else options for name, options in stored.items()}


def _named(config: Config) -> Values:
    return config.model_dump(mode="json", exclude_unset=True)


def _laid_over(config: Config, stored: Values, source: str, written: Values | None = None) -> Config:
    """`written` is `stored` with its references to the environment."""
    named = _named(config)
    values = {name: overlaid(section, named[name]) if name in named else section for name, section in stored.items()}
    for place, value in leaves(values):
        if isinstance(value, str) and REFERENCE.search(value) and value != value_at(named, place):
            raise ConfigError(
                f"The run had {dotted(place)}={value}, and that variable is not set. Set it, or give that key."
            )
    saved.refuse_code(source, written or stored, values, {dotted(place) for place, _ in leaves(named)})
    saved.refuse_concealed(values)
    checked = validate(Config, values)
    sections = {name: getattr(checked, name) for name in values}
    config = config.replace(**sections)
    return config if written is None else saved.with_references(config, written, stored)


def _with_references_of(folder: Path, config: Config) -> Config:
    """A manifest holds numbers as they are, and config.yaml is written anew with the references that it had."""
    if not (folder / saved.NAME).is_file():
        return config
    written = {name: section for name, section in _read(folder / saved.NAME).items() if name in LEARNING_SECTIONS}
    return saved.with_references(config, written, resolved_references(written))


def _without(values: Mapping[str, Any], *keys: str) -> Values:
    return {key: value for key, value in values.items() if key not in keys}
