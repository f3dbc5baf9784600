"""The end of `--help`: the groups as they are shipped, and examples."""

from pathlib import Path

_GROUPS = {
    "model": "the shape; or model.pretrained=openai-community/gpt2; or model._target_=your.Model",
    "parallel": "the layout; or parallel.dp=2 parallel.mp=2 parallel.pp=2",
    "passes": "the rewrites; add one as passes.sharding.stage=3",
    "cluster": "the machines that `plan` predicts time and memory for",
    "rules": "how mp splits the weights",
    "experiment": "whole recipes; add your own with --config-dir",
    "search": "with -m, what Optuna looks for",
    "submit": "with -m, where submitit runs the jobs",
}
_EXAMPLES = """\
examples:
  meshwright compare parallel=dp2_mp2_pp2
  meshwright compare --strategy parallel=dp2 --strategy "parallel=pp2 passes=fast"
  meshwright compare RUN_FOLDER RUN_FOLDER
  meshwright plan model=gpt2_xl parallel.mp=2 parallel.pp=4
  meshwright plan model=gpt2_xl cluster=a100 parallel=auto parallel.devices=16 passes.amp.dtype=bf16
  meshwright train data.path=book.txt parallel.dp=2 run.dir=runs/book checkpoint.resume=auto
  meshwright train experiment=chat_lora data.path=chats.jsonl
  meshwright eval runs/book
  meshwright train -m parallel.dp=1,2 parallel.pp=1,2 optim.lr=3e-4,1e-3
  meshwright dashboard runs
  meshwright generate runs/book --prompt "Once upon a time"
  meshwright export runs/book my-model

exit status: 0 success, 1 a failed run or comparison, 2 a refused config or input"""


def help_text() -> str:
    lines = ["groups:"]
    for group, meaning in _GROUPS.items():
        presets = sorted(path.stem for path in (Path(__file__).parent / group).glob("*.yaml"))
        lines += [f"  {group + '=':<13}{', '.join(presets)}", f"  {'':<13}  {meaning}"]
    return "\n".join([*lines, "", _EXAMPLES])
