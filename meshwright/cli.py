"""The command line. Heavy imports wait until a command runs, so that help and config errors come at once."""

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, NoReturn

from meshwright.conf.compose import load_comparison, load_config, validate
from meshwright.conf.errors import ConfigError, RunError
from meshwright.conf.foreign_keys import translation
from meshwright.conf.help import help_text
from meshwright.conf.overrides import list_override, text_override
from meshwright.conf.primary import primary_override
from meshwright.conf.schema import Config, Exporting, Sampling
from meshwright.conf.secrets import conceal_text

_SAMPLING_HELP = {
    "prompt": "the text to continue",
    "tokens": "the most tokens to add (default: %(default)s)",
    "temperature": "0 always takes the likeliest token (default: %(default)s)",
    "top_k": "choose among this many of the likeliest tokens (default: all)",
    "seed": "the same seed gives the same text (default: %(default)s)",
    "chat": "take the prompt as a user's turn, and print the answer",
    "system": "with --chat, the system's turn",
}


def _console(stderr: bool = False) -> Any:
    from meshwright.trainer.report.console import make_console

    return make_console(stderr=stderr)


def _announce_loading() -> None:
    if os.environ.get("RANK", "0") == "0":
        print("Loading PyTorch ...", flush=True)


def _folders(arguments: argparse.Namespace) -> list[str]:
    """The words that are no overrides. A sweep's folders have an equals sign too."""
    return [word for word in arguments.overrides if "=" not in word or Path(word).is_dir()]


def _resuming(arguments: argparse.Namespace, folders: Sequence[str]) -> Config:
    overrides = [text_override("checkpoint.resume", x) if x in folders else x for x in arguments.overrides]
    return load_config(overrides, arguments.config_dir)


def _train(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.overrides, arguments.config_dir)
    _announce_loading()
    from meshwright.trainer.commands.train import train

    train(config, _console())
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    folders = _folders(arguments)
    overrides = [word for word in arguments.overrides if word not in folders]
    if len(folders) not in (0, 2):
        raise ConfigError(f"compare takes KEY=VALUE overrides, or two run folders, but got {' '.join(folders)}.")
    for key, texts in (("compare.runs", folders), ("compare.strategies", arguments.strategy)):
        overrides += [list_override(key, texts)] if texts else []
    configs = load_comparison(overrides, arguments.config_dir)
    _announce_loading()
    from meshwright.trainer.commands.compare import compare

    return 0 if all(verdict.matches for verdict in compare(*configs, _console())) else 1


def _plan(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.overrides, arguments.config_dir)
    from meshwright.trainer.commands.plan import plan

    plan(config, _console())
    return 0


def _eval(arguments: argparse.Namespace) -> int:
    folders = _folders(arguments)
    if len(folders) > 1:
        raise ConfigError(f"eval takes KEY=VALUE overrides and one checkpoint, but got {' '.join(folders)}.")
    config = _resuming(arguments, folders)
    _announce_loading()
    from meshwright.trainer.commands.evaluate import evaluate

    evaluate(config, _console())
    return 0


def _replay(arguments: argparse.Namespace) -> int:
    folders = _folders(arguments)
    if len(folders) != 1:
        raise ConfigError("replay takes one run folder or checkpoint, and KEY=VALUE overrides for the layout.")
    config = _resuming(arguments, folders)
    _announce_loading()
    from meshwright.trainer.commands.replay import replay

    found = replay(config, _console())
    return 0 if found is None or found.first_difference is None else 1


def _data(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.overrides, arguments.config_dir)
    from meshwright.trainer.commands.data import show_data

    show_data(config, max(0, arguments.samples), _console())
    return 0


def _sweep(arguments: argparse.Namespace) -> int:
    strategies = getattr(arguments, "strategy", None)
    overrides = arguments.overrides + ([list_override("compare.strategies", strategies)] if strategies else [])
    from meshwright.trainer.sweep.driver import run_sweep

    return 0 if run_sweep(arguments.command, overrides, arguments.config_dir, _console()) else 1


def _dashboard(arguments: argparse.Namespace) -> int:
    from meshwright.trainer.commands.dashboard import dashboard

    dashboard(arguments.folder, arguments.port)
    return 0


def _export(arguments: argparse.Namespace) -> int:
    options = validate(Exporting, {name: getattr(arguments, name) for name in Exporting.model_fields})
    from meshwright.trainer.commands.export import export

    export(arguments.checkpoint, arguments.folder, options, _console())
    return 0


def _generate(arguments: argparse.Namespace) -> int:
    sampling = validate(Sampling, {name: getattr(arguments, name) for name in _SAMPLING_HELP})
    from meshwright.trainer.commands.generate import generate

    for text in generate(arguments.checkpoint, sampling, arguments.tokenizer, _console(stderr=True), arguments.base):
        print(text, end="", flush=True)
    print()
    return 0


def _version() -> str:
    try:
        return version("meshwright")
    except PackageNotFoundError:
        return "unknown: this is a checkout that is not installed"


def _parser() -> argparse.ArgumentParser:
    style: dict[str, Any] = {"epilog": help_text(), "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser(
        "meshwright", description="Trains a language model on any layout of dp, cp, ep, mp and pp.", **style
    )
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, run, summary in (
        ("train", _train, "train a model"),
        ("compare", _compare, "prove that a layout gives one device's result"),
        ("plan", _plan, "show how a job would run, without starting it"),
        ("eval", _eval, "score a checkpoint or a pretrained model on the validation data"),
        ("replay", _replay, "train an exact run again, and name the first step that differs from its log"),
        ("data", _data, "show samples with their counted tokens, and totals"),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", **style)
        command.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
        command.add_argument("--config-dir", metavar="FOLDER", help="a folder of your own config groups")
        command.add_argument("--config-path", "-cp", metavar="FOLDER", help="where --config-name lies, such as a run")
        command.add_argument("--config-name", "-cn", metavar="NAME", help="a YAML file to start from (default: config)")
        if run not in (_eval, _replay, _data):
            command.add_argument(
                "-m",
                "--multirun",
                dest="run",
                action="store_const",
                const=_sweep,
                help="run every combination of KEY=A,B",
            )
        command.set_defaults(run=run)
    commands.choices["data"].add_argument("--samples", type=int, default=2, help="how many to show (default: 2)")
    commands.choices["compare"].add_argument(
        "--strategy", action="append", metavar="OVERRIDES", help="compare these overrides too; may be repeated"
    )
    for each in (parser, *commands.choices.values()):  # some launchers pass it, beside the environment that we read
        each.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    for name, run, summary in (
        ("export", _export, "write a checkpoint as a model that transformers loads"),
        ("generate", _generate, "sample text from a checkpoint or a model"),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", **style)
        others = "; or a model's name or folder, or a PEFT adapter" if run is _generate else ""
        command.add_argument(
            "checkpoint", metavar="CHECKPOINT", help=f"a checkpoint, or a run folder for its best or newest{others}"
        )
        command.add_argument("--tokenizer", metavar="NAME", help="for a run on token ids: bytes, or a name or folder")
        command.add_argument("--base", metavar="NAME", help="the pretrained model of a LoRA run, if it has moved")
        command.set_defaults(run=run)
    commands.choices["export"].add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    commands.choices["export"].add_argument("--dtype", help="float32, bfloat16 or float16 (default: as trained)")
    commands.choices["export"].add_argument("--merge", action="store_true", help="merge LoRA into a whole model")
    for name, text in _SAMPLING_HELP.items():
        flag, default = f"--{name.replace('_', '-')}", Sampling.model_fields[name].default
        commands.choices["generate"].add_argument(
            flag, default=default, help=text, action="store_true" if default is False else "store"
        )
    summary = "watch runs in a browser"
    command = commands.add_parser("dashboard", help=summary, description=f"{summary.capitalize()}.", **style)
    command.add_argument("folder", nargs="?", default=".", metavar="FOLDER", help="holds the runs (default: here)")
    command.add_argument("--port", type=int, help="on 127.0.0.1 (default: 8470, or any free one)")
    command.set_defaults(run=_dashboard)
    return parser


def _from_wandb_agent(word: str) -> str:
    """An agent writes `--optim.lr=0.001`, with Python's spelling of values."""
    key, equals, value = word.removeprefix("--").partition("=")
    is_setting = equals and key.partition(".")[0] in (*Config.model_fields, "experiment")
    return f"{key}={'null' if value == 'None' else value}" if is_setting else word


def run(argv: Sequence[str]) -> int:
    """Runs a command line and returns its exit status."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(list(map(_from_wandb_agent, argv)))
    if rest and "overrides" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(rest)}. This command takes flags, which --help lists")
    if unknown := [word for word in rest if word.startswith("-")]:
        flags = [word.partition("=")[0] for word in unknown]
        advice = [f"{flag}: {translation(flag)}" for flag in flags if translation(flag)]
        parser.error("\n".join([f"unrecognized arguments: {' '.join(flags)}. Settings are written KEY=VALUE", *advice]))
    if rest:
        arguments.overrides += rest  # those that follow a flag
    if "config_path" in arguments:
        arguments.overrides[:0] = primary_override(arguments.config_path, arguments.config_name)
    if "WANDB_SWEEP_ID" in os.environ and "overrides" in arguments:  # an agent needs the results, so not offline
        arguments.overrides.insert(0, f"wandb.mode={os.environ.get('WANDB_MODE', 'online')}")
    try:
        return arguments.run(arguments)
    except (ConfigError, RunError) as error:
        print(f"meshwright: {conceal_text(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("meshwright: interrupted.", file=sys.stderr)
        return 1
    except (RuntimeError, MemoryError) as error:
        from meshwright.trainer.launch.out_of_memory import outside_ranks

        if (message := outside_ranks(arguments.command, error)) is None:
            raise
        print(f"meshwright: {message}", file=sys.stderr)
        return 1


def main() -> NoReturn:
    gc.set_threshold(2_000_000)  # importing torch makes a million objects, which all last
    status = run(sys.argv[1:])
    if status and "LOCAL_RANK" in os.environ:  # this process is a rank, and an orderly exit would wait for its peers
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # spares the exit a last collection
    sys.exit(status)
