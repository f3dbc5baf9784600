"""A plan as tables."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

import yaml
from rich.console import Console
from rich.table import Table
from rich.text import Text

from meshwright.strategies.engines import ENGINES
from meshwright.strategies.ir.mesh import EXPERTS, Coordinate
from meshwright.strategies.plan import Plan
from meshwright.strategies.schedule.order import Exchange
from meshwright.trainer.planner.units import count, size_text
from meshwright.trainer.report import account
from meshwright.trainer.report.console import table

_MOST_STAGES = 16  # rows of the mesh and of the timeline
_MARKS = {"forward": ("F", "black on cyan"), "backward": ("B", "black on yellow"), "weight": ("W", "black on green")}


def print_plan(console: Console, plan: Plan, saved: account.Json) -> None:
    """`saved` is its plan.json."""
    console.print()
    for part in (_mesh(plan), _stages(plan), _placements(plan), _collectives(plan)):
        if part.row_count:
            console.print(part)
    _print_rules(console, plan)
    _print_schedule(console, plan)
    if plan.history:
        console.print(_passes(saved))
    for module, op in plan.replicated_ops.items():
        console.print(
            f"{op} in {module or 'the model'} has no signature, so its inputs are gathered and it runs replicated."
        )


def _mesh(plan: Plan) -> Table:
    mesh = plan.mesh
    shown, size = range(min(mesh.dp, 4)), mesh.cp * mesh.mp
    result = table(
        f"Mesh: each cell is {'cp x mp' if mesh.cp > 1 else 'an mp group of'} ranks",
        "",
        *(f"dp {dp}" for dp in shown),
        *(["..."] * (mesh.dp > 4)),
    )
    for pp in range(min(mesh.pp, _MOST_STAGES)):
        firsts = (mesh.rank(Coordinate(dp, 0, pp)) for dp in shown)
        result.add_row(
            f"stage {pp}",
            *(f"ranks {_ranges(range(rank, rank + size))}" if size > 1 else f"rank {rank}" for rank in firsts),
        )
    if mesh.pp > _MOST_STAGES:
        result.add_row("...")
    return result


def _stages(plan: Plan) -> Table:
    headers = ("stage", "layers", "compute", "parameters a rank", "saved a micro-batch", "micro-batches held")
    result, total = table("Stages", *headers, numeric=4), sum(stage.flops for stage in plan.stages)
    for index, stage in enumerate(plan.stages):
        forward = [program for (role, _), program in stage.variants[0].programs.items() if role == "forward"]
        result.add_row(
            str(index),
            ", ".join(_extent(*each) for each in stage.extent.values()),
            f"{stage.flops / total:.0%}",
            f"{plan.parameters_held(plan.mesh.rank(Coordinate(pp=index))):,}",
            size_text(sum(tensor.bytes for program in forward for tensor in program.saved)),
            f"{plan.timeline.most_held(index) / len(stage.layers):g}",
        )
    return result


def _extent(start: float, end: float) -> str:
    """A layer that is cut has the halves a and b."""
    if start == end:
        return "head" if start else "embedding"
    first, last = f"{int(start)}{'b' * bool(start % 1)}", f"{math.ceil(end) - 1}{'a' * bool(end % 1)}"
    return f"{first}-{last}" if math.ceil(end) - int(start) > 1 else max(first, last, key=len)


def _placements(plan: Plan) -> Table:
    result = table("Placements", "parameter", "shape", "on mp", "on dp", "stages")
    split = plan.sharding_stages()
    on_dp = [f"sharded: {what}" if what else "Replicate" for what in account.SHARDED]
    same_rows: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for name, each in plan.parameters.items():
        pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", name, count=1)
        on_mp = f"ep: {each.placements.ep}" if EXPERTS in each.placements.shards() else str(each.placements.mp)
        same_rows[pattern, " x ".join(map(str, each.shape)), on_mp, on_dp[split[name]]].update(each.stages)
    for row, stages in same_rows.items():
        tied = row[0] in plan.parameters and len(stages) > 1
        result.add_row(*row, _ranges(stages) + " (tied)" * tied)
    return result


def _collectives(plan: Plan) -> Table:
    title = f"Communication of one rank in a step{ENGINES[plan.engine].caveat}"
    result = table(title, "stage", "task", "call", "group", "calls", "data", numeric=2)
    for index, stage in enumerate(plan.stages[:_MOST_STAGES]):
        calls: Counter[tuple[str, str, str]] = Counter()
        sizes: Counter[tuple[str, str, str]] = Counter()
        variant = stage.variants[0]
        for step in stage.order:
            found = []
            if isinstance(step, Exchange):
                for transfer in step.sends:
                    tensors = plan.stages[step.peer].variants[0].incoming[transfer.direction, transfer.target.chunk]
                    found += [((transfer.source.role, "send", f"to stage {step.peer}"), x) for x in tensors.values()]
            else:
                last = step.micro_batch == plan.micro_batches - 1
                made = variant.program(step).collectives
                found += [
                    ((step.role, call.op, call.group), call.tensor) for call in made if last or not call.last_only
                ]
            for key, tensor in found:
                calls[key] += 1
                sizes[key] += tensor.bytes
        for key in calls:
            result.add_row(str(index), *key, f"{calls[key]:,}", size_text(sizes[key]))
    return result


def _print_rules(console: Console, plan: Plan) -> None:
    if plan.derived_rules:
        console.print("Rules", style="bold")
        console.print("# rules=auto chose these. To edit them, save them as conf/rules/mine.yaml,", style="dim")
        console.print("# and add: --config-dir conf rules=mine", style="dim")
        rules = (rule.model_dump(mode="json", exclude_defaults=True) for rule in plan.derived_rules)
        lines = (yaml.safe_dump(rule, default_flow_style=True, sort_keys=False, width=math.inf) for rule in rules)
        console.print(Text("mp:\n" + "".join(f"  - {line}" for line in lines)), soft_wrap=True)


def _print_schedule(console: Console, plan: Plan) -> None:
    timeline = plan.timeline
    most = max(timeline.most_held(index) / len(stage.layers) for index, stage in enumerate(plan.stages))
    console.print("Schedule", style="bold")
    console.print(
        f" {plan.schedule}, {count(plan.micro_batches, 'micro-batch', 'micro-batches')}: a bubble of "
        f"{timeline.bubble:.1%} with equal stages and free communication.\n"
        f" A stage holds at most {most:g} at once. The order is proved free of deadlock."
    )
    scale = min(4.0, (console.width - 11) / timeline.length)
    scale = int(scale) or scale
    for index, spans in enumerate(timeline.spans[:_MOST_STAGES]):
        line = Text()
        for task, start, end in spans:
            if task.role in _MARKS and (width := round(end * scale) - round(start * scale)):
                mark, style = _MARKS[task.role]
                mark = mark.lower() if task.chunk // plan.mesh.pp % 2 else mark
                label = f"{mark}{task.micro_batch}"
                line.append("." * (round(start * scale) - len(line)), "dim")
                line.append(label.ljust(width) if len(label) <= width else mark * width, style)
        line.append("." * (round(timeline.length * scale) - len(line)), "dim")
        console.print(Text(f" stage {index:<3}") + line, no_wrap=True)
    legend = "F forward, B backward" + ", W weight gradients" * (plan.schedule == "zero_bubble")
    console.print(
        f" {legend}{', lower case for every second chunk' * (len(plan.stages[0].layers) > 1)}; dots are idle.\n",
        style="dim",
    )


def _passes(plan: account.Json) -> Table:
    result = table("Passes, in order", "pass", "type", "options", "changes, over all stages")
    for record in plan["pass_history"]:
        changes = "\n".join([*account.pass_changes(plan, record), *record["notes"]]) or "none on this layout"
        options = "\n".join(f"{key}={value}" for key, value in record["options"].items())
        result.add_row(record["name"], record["type"], options, changes)
    return result


def _ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
