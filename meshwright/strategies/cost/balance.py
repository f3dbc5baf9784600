"""Balances pipeline stages."""

import functools
import itertools
from collections.abc import Callable


@functools.lru_cache(maxsize=64)
def balance(costs: tuple[int, ...]) -> Callable[[int], tuple[int, ...]]:
    """From a number of parts, to where each after the first starts. The dearest is cheapest, and the rest even."""
    totals = [0, *itertools.accumulate(costs)]

    @functools.cache
    def best(end: int, count: int) -> tuple[int, int, tuple[int, ...]]:
        if count == 1:
            return totals[end], totals[end] ** 2, ()
        options: list[tuple[int, int, tuple[int, ...]]] = []
        for start in range(end - 1, count - 2, -1):
            cost = totals[end] - totals[start]
            if options and cost > options[-1][0]:  # the last part is the dearest now, and only grows
                break
            dearest, squares, starts = best(start, count - 1)
            options.append((max(dearest, cost), squares + cost**2, (*starts, start)))
        return min(options)

    return lambda parts: best(len(costs), parts)[2]
