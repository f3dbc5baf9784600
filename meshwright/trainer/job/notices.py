"""What a user would want to know of a job that runs as asked, but perhaps not as meant."""

from collections.abc import Iterator

from meshwright.conf.schema import Config
from meshwright.strategies.plan import Plan

_FAR_BELOW = 8  # times


def notices(given: Config, settled: Config, plan: Plan) -> Iterator[str]:
    yield from plan.notices
    length, positions = settled.data.seq_len or 0, settled.model.n_positions
    if given.data.seq_len is None and settled.data.packing == "stream" and length * _FAR_BELOW <= positions:
        yield (
            f"data.seq_len is unset, so samples have {length} tokens, though the model takes up to {positions:,}. "
            "Set data.seq_len for a real run."
        )
    if plan.exact_mp and (given.parallel.micro_batch_size or 1) > 1:
        yield "Under passes.exact each sample runs by itself, whatever parallel.micro_batch_size says."
    if (
        plan.device == "cuda"
        and plan.engine == "torch"
        and not plan.exact_mp
        and "inductor" not in (each.name for each in plan.history)
    ):
        yield "This plan runs each small op as a GPU kernel of its own. Add passes=fast to fuse them."
