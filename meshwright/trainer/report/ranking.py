"""What a search of layouts found."""

from rich.console import Console

from meshwright.strategies.cost.estimate import Estimate
from meshwright.trainer.planner.search import Ranking
from meshwright.trainer.planner.units import seconds_text, size_text
from meshwright.trainer.report.console import count, table


def print_ranking(console: Console, ranking: Ranking) -> None:
    title = f"The best of {count(ranking.tried, 'layout')}, of which {ranking.too_large:,} do not fit"
    axes = [axis for axis in ("dp", "cp", "mp", "pp") if axis != "cp" or any(x.choice.cp > 1 for x in ranking.best)]
    result = table(title, " x ".join(axes), "micro", "schedule", "sharding", "recompute", "step", "memory", "why")
    winner = ranking.best[0]
    for each in ranking.best:
        choice, about = each.choice, "" if each.exact else "~"
        result.add_row(
            " x ".join(str(choice.mesh[axis]) for axis in axes)
            + f", ep {choice.ep}" * (choice.ep > 1)
            + ", sp" * choice.sequence_parallel,
            str(choice.micro_batch_size),
            choice.schedule + f" x{choice.chunks}" * (choice.chunks > 1),
            *(str(choice.sharding), choice.recompute),
            *(about + seconds_text(each.seconds), about + size_text(each.bytes)),
            _reason(each, winner),
        )
    console.print(result)
    if any(each.choice.sequence_parallel for each in ranking.best):
        console.print("sp is sequence parallelism.", style="dim")
    if not all(each.exact for each in ranking.best):
        console.print("~ is an estimate from a few compiled layers; the others are from the whole plan.", style="dim")
    spelled = winner.choice.overrides()
    unused = {"chunks": winner.choice.chunks == 1, "stage_layers": winner.choice.stage_layers is None}
    unused |= {"cp": winner.choice.cp == 1, "ep": winner.choice.ep == 1, "sequence_parallel": winner.choice.mp == 1}
    console.print("To get the first without a search:", style="bold")
    console.print(" ".join(text for key, text in spelled.items() if not unused.get(key)) + "\n", soft_wrap=True)


def _reason(each: Estimate, winner: Estimate) -> str:
    if each is winner:
        return f"quickest; {each.communication:.0%} collectives, {each.bubble:.0%} bubble"
    ours, theirs = each.choice, winner.choice
    extra = {
        "more communication": each.communication * each.seconds - winner.communication * winner.seconds,
        "a larger bubble": each.bubble * each.seconds - winner.bubble * winner.seconds,
    }
    if ours.recompute != theirs.recompute and theirs.recompute != "full" and ours.recompute != "none":
        work = "recomputation"
    elif ours.mp > theirs.mp:
        work = "more splitting by mp"
    elif ours.micro_batch_size < theirs.micro_batch_size:
        work = "smaller micro-batches"
    else:
        work = "fewer ranks" if ours.ranks < theirs.ranks else "more work a rank"
    extra[work] = each.seconds - winner.seconds - sum(extra.values())
    slower = each.seconds / winner.seconds - 1
    return f"{slower:.0%} slower: {max(extra, key=extra.__getitem__)}" if slower >= 0.005 else "about as quick"
