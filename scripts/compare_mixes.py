#!/usr/bin/env python3
"""Run `compare` on seeded mixes of layout, passes, precision and rate. All are correct, so each must match.

python scripts/compare_mixes.py [SEED ...]     # by default 0 to 39; every fourth is 200 steps long
"""

import random
import sys
import tempfile

import meshwright
from meshwright.trainer.comparison.verdict import Verdict

MESHES = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 1), (2, 1, 2), (1, 2, 2), (2, 2, 2), (3, 1, 1)]
PRECISIONS = ["", "passes.amp.dtype=bf16", "passes.amp.dtype=fp16 passes.amp.initial_scale=262144"]
GPT2 = "model.n_layer=2 model.n_embd=32"
LLAMA = "model=llama_tiny model.args.num_hidden_layers=2 model.args.hidden_size=32 model.args.intermediate_size=64"


def mix(seed: int) -> list[str]:
    """The precisions take turns, so that long runs have all three."""
    pick = random.Random(seed).choice
    (dp, mp, pp), engine = pick(MESHES), pick(["torch"] * 5 + ["deepspeed"])
    words = [
        pick([GPT2, f"{GPT2} model.dropout=0.1", f"{GPT2} model.bias=false", LLAMA]),
        f"parallel.dp={dp} parallel.mp={mp} parallel.pp={pp} parallel.micro_batch_size={pick([1, 2])}",
        f"train.seed={seed} train.steps={10 if seed % 4 else 200} train.global_batch_size={max(4, 2 * dp)}",
        f"optim.lr={pick([1e-4, 6e-4, 3e-3, 1e-2])} optim.grad_clip={pick([1.0, 1.0, 0.1, 0])}",
        f"optim.schedule={pick(['cosine', 'constant'])} optim.warmup_steps={pick([0, 0, 5])}",
        PRECISIONS[seed % 3],
        f"passes={pick(['default', 'default', 'none'])}",
        f"passes.sharding.stage={pick([0, 1] if engine == 'deepspeed' and pp > 1 else [0, 1, 2, 3])}",
        pick(["", "passes.recompute.mode=full", "passes.recompute.mode=selective"]),
        pick(["", "passes.fuse_qkv.enabled=true"]),
        pick(["", "passes.sequence_parallel.enabled=true"]) * (mp > 1),
    ]
    if engine == "torch":
        words += [
            f"launcher=threads parallel.schedule={pick(['1f1b', 'gpipe', 'zero_bubble'])}",
            pick(["", "passes.overlap_communication.enabled=true"]),
            pick(["", "passes.update_tied_once.enabled=true"]),
        ]
    return " ".join([*words, f"engine={engine} data.seq_len=16 data.val_fraction=0.001"]).split()


def compare(overrides: list[str]) -> Verdict:
    with tempfile.TemporaryDirectory() as folder:
        (verdict,) = meshwright.compare(*overrides, f"run.dir={folder}", "wandb.mode=disabled", "compare.locate=false")
    return verdict


def main() -> None:
    seeds, matched = [int(word) for word in sys.argv[1:]] or range(40), 0
    for seed in seeds:
        verdict = compare(mix(seed))
        matched += verdict.matches
        drift = verdict.drift.worst("loss") if verdict.drift else 0
        print(f"{seed}: {verdict.finding}; {'; '.join(verdict.faults) or verdict.worst_tensor}; loss drift {drift:.1e}")
        print(f"    {' '.join(mix(seed))}", flush=True)
    print(f"{matched} of {len(seeds)} match")
    sys.exit(matched < len(seeds))


if __name__ == "__main__":
    main()
