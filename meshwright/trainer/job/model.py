"""Settles the model's part of a config, and opens the model that it describes."""

from dataclasses import dataclass, field, replace

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ModelConfig
from meshwright.conf.schema import Config
from meshwright.models.adopting import shaped_for_lora
from meshwright.models.families import describe_model, family_of
from meshwright.models.family import ModelSource, structure
from meshwright.models.few_bits import CodedSource, Quantised, in_few_bits, planned_in_few_bits
from meshwright.models.hub import find_file
from meshwright.models.loading import LoadedSource, load_pretrained
from meshwright.models.origin import Origin, persistent_buffers
from meshwright.models.recipes import Recipe
from meshwright.models.tuning import tuned
from meshwright.strategies.capture import vocabulary_of
from meshwright.strategies.compiler import capture_setting
from meshwright.trainer.checkpoints.attachments import saved_origin
from meshwright.trainer.checkpoints.base import base_folder, base_of, is_made_from_a_run, open_base
from meshwright.trainer.checkpoints.manifest import Base, Checkpoint
from meshwright.trainer.checkpoints.model import SavedWeights
from meshwright.trainer.checkpoints.reuse import find_base, model_folder
from meshwright.trainer.checkpoints.store import Notify
from meshwright.trainer.data.corpus import Corpus
from meshwright.trainer.data.tokenizers import HubTokenizer
from meshwright.trainer.job.added_tokens import unseen_tokens
from meshwright.trainer.job.objective import with_loss_settled
from meshwright.trainer.job.recipe import with_sample_shape

_LOOP_LENGTH = 1024  # tokens; a script's sequences are not known before they come


@dataclass(frozen=True)
class OpenModel:
    config: Config
    source: ModelSource
    new_tokens: bool  # it has rows for tokens that it has never seen
    corpus: Corpus | None
    origin: Origin = field(default_factory=Origin)
    base: Base | None = None
    notices: tuple[str, ...] = ()

    @property
    def quantised(self) -> Quantised:
        return self.source.quantised if isinstance(self.source, CodedSource) else {}


def described(config: ModelConfig, start: Checkpoint | None, notify: Notify) -> ModelConfig:
    """A resumed run looks for its pretrained model only if that holds its frozen weights."""
    saved = start.manifest if start else None
    is_the_same = saved is not None and saved.model.pretrained == config.pretrained
    if start and saved and saved.base and config.pretrained:
        stays = is_the_same and (base_folder(start) is not None or is_made_from_a_run(saved.base))
        config = config.read_from(find_base(start, None if stays else config.pretrained))
    elif config.pretrained is not None and not is_the_same:
        config = config.read_from(model_folder(config.pretrained, notify))
    return describe_model(config, saved.model if saved else None)


def open_model(config: Config, corpus: Corpus | None, start: Checkpoint | None = None) -> OpenModel:
    """With drawn weights. Only a model that states its vocabulary can do without the `corpus`."""
    model, family = config.model, family_of(config.model)
    parts = (*corpus.sources, *corpus.held_out) if corpus else ()
    largest, source = max(((part.stream.largest_id, part.label) for part in parts), default=(0, ""))
    known = corpus.tokenizer.vocab_size if corpus and corpus.tokenizer else 0
    known = known or (start and start.manifest.model.vocab_size) or 0  # ids alone do not tell it
    resized = corpus is not None and start is None and _has_added_tokens(config, corpus, largest)
    vocab_size = known if resized else model.vocab_size or max(largest + 1, known)
    config = config.replace(model=family.settle(model, vocab_size))
    says_its_shape = config.model.vocab_size is not None
    opened = family.open(config.model, config.train.seed)
    if config.model.lora.is_on and start is None:
        shaped = shaped_for_lora(config.model, structure(opened))
        if shaped is not config.model:
            resized = resized or shaped.vocab_size != config.model.vocab_size
            config, opened = config.replace(model=shaped), family.open(shaped, config.train.seed)
        _check_adapters_tokens(config, corpus)
    if config.loss.name == "loop" and config.data.seq_len is None:
        config = config.replace(data={"seq_len": min(_LOOP_LENGTH, config.model.n_positions)})
    config = with_loss_settled(with_sample_shape(config, corpus, opened, bounded=says_its_shape))
    if not says_its_shape:
        found = vocabulary_of(structure(opened), config.data.seq_len or 1, capture_setting(config))
        config = config.replace(model={"vocab_size": found})
    if largest >= (vocab_size := config.model.vocab_size or 0):
        raise ConfigError(
            f"{source} has the token id {largest}, but model.vocab_size={vocab_size}. "
            f"Use a model with a vocabulary of {largest + 1} or more, or the tokenizer that fits this one."
        )
    return OpenModel(config, opened, resized, corpus)


def with_weights(model: OpenModel, start: Checkpoint | None) -> OpenModel:
    """The model as the run starts it. A `start` holds its own parameters, but for those of its base."""
    config, drawn = model.config.model, model.source
    if start is None and config.pretrained is None:
        model = with_tuning(replace(model, origin=Origin(persistent_buffers(structure(drawn)))), None)
        return replace(model, source=in_few_bits(config, model.source, recipes={}))
    if start is None:
        loaded, origin, notices = load_pretrained(config, drawn)
        model = replace(model, source=loaded, origin=origin, notices=tuple(notices))
        model = with_tuning(_with_unseen_tokens(model, loaded), None)
        base = base_of(config.source, structure(model.source), origin.storage)
        return replace(model, base=base, source=in_few_bits(config, model.source, loaded.stored, loaded.recipes))
    origin, base, quantised = saved_origin(start), start.manifest.base, start.manifest.quantised
    source: ModelSource = LoadedSource(drawn, origin.buffers) if origin.buffers else drawn
    stored, in_base = None, dict[str, Recipe]()
    if base is not None and origin.storage is not None:
        stored = open_base(start, origin.storage, config.source or base.source, "Name that model in model.pretrained.")
        recipes = dict(reversed(origin.storage.recipes))
        source, in_base = LoadedSource(drawn, origin.buffers, recipes, stored), {x: recipes[x] for x in base.parameters}
        base = base.model_copy(update={"source": Base.absolute(config.source or base.source)})
    if saved := quantised.keys() - in_base.keys():
        source = SavedWeights(source, start, frozenset(saved))
    model = with_tuning(replace(model, source=source, origin=origin, base=base), start)
    return replace(model, source=in_few_bits(config, model.source, stored, in_base, quantised))


def without_weights(model: OpenModel) -> OpenModel:
    """For a plan."""
    model = with_tuning(model, None)
    return replace(model, source=planned_in_few_bits(model.config.model, model.source))


def with_tuning(model: OpenModel, start: Checkpoint | None) -> OpenModel:
    config, saved = model.config, start.manifest.model.lora if start else None
    has_weights = model.origin.storage is not None or config.model.pretrained is None
    settled, source = tuned(config.model, model.source, config.train.seed, saved, model.new_tokens, has_weights)
    return replace(model, config=config.replace(model=settled), source=source)


def _with_unseen_tokens(model: OpenModel, loaded: LoadedSource) -> OpenModel:
    """An adapter on the layers cannot teach a token whose own rows say nothing."""
    config = model.config.model
    if not config.lora.is_on or model.new_tokens or model.corpus is None:
        return model
    unseen = unseen_tokens(config, loaded, model.corpus)
    if not unseen:
        return model
    notice = f"{config.pretrained} has never seen {', '.join(unseen[:5])}, so its embeddings and its head train whole."
    return replace(model, new_tokens=True, notices=(*model.notices, notice))


def _check_adapters_tokens(config: Config, corpus: Corpus | None) -> None:
    """With the base's tokenizer, the tokens that an adapter was trained on would be spelt out in pieces."""
    key, source = "model.lora.pretrained", config.model.lora.pretrained
    if not (source and corpus and corpus.tokenizer) or config.data.tokenizer is not None:
        return
    if find_file(key, source, "tokenizer.json"):
        ours = corpus.tokenizer.portable()
        lacking = [x for index, x in HubTokenizer.load(key, source).added_tokens.items() if ours.token(index) != x]
        if lacking:
            raise ConfigError(
                f"{key}={source} has the token {lacking[0]}, which the model's tokenizer lacks. "
                f"Set data.tokenizer={source}."
            )


def _has_added_tokens(config: Config, corpus: Corpus, largest: int) -> bool:
    """A model's own tokenizer may list tokens that it has no rows for. Those count only if the data has them."""
    model, tokenizer = config.model, corpus.tokenizer
    if not (model.pretrained and model.vocab_size and tokenizer) or tokenizer.vocab_size <= model.vocab_size:
        return False
    are_added = tokenizer.portable().added_tokens.keys() >= set(range(model.vocab_size, tokenizer.vocab_size))
    return are_added and (largest >= model.vocab_size or config.data.tokenizer not in (None, model.pretrained))
