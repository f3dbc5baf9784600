"""For tests that drive the dashboard in a browser."""

import json
from pathlib import Path

LOSS_LINES = "(document.getElementById('chart-loss')?.data ?? []).filter((trace) => trace.mode !== 'markers')"


def write_run(folder, steps=3, **documents):
    Path(folder).mkdir(parents=True)
    rows = ({"step": step, "loss": 10 / step, "tokens_per_s": 100.0} for step in range(1, steps + 1))
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for name, content in documents.items():
        Path(folder, f"{name}.json").write_text(json.dumps(content))


def until(page, expression):
    """Polls from outside, as the page's own policy forbids evaluating text."""
    for _ in range(300):
        if found := page.evaluate(expression):
            return found
        page.wait_for_timeout(100)
    raise AssertionError(f"never true: {expression}")
