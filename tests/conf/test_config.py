import re
from pathlib import Path

import pytest
from support import REPOSITORY

from meshwright.conf.compose import _keys, load_config
from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config, OptimConfig
from meshwright.strategies.passes.manager import configured_passes
from meshwright.trainer.optim.learning_rate import learning_rate
from meshwright.trainer.sweep.driver import compose_sweep

SHIPPED = [f"{path.parent.name}={path.stem}" for path in sorted((REPOSITORY / "meshwright/conf").glob("*/*.yaml"))]


@pytest.mark.parametrize("choice", [choice for choice in SHIPPED if not choice.startswith(("search=", "submit="))])
def test_every_shipped_config_composes(choice):
    config = load_config([choice])
    assert set(configured_passes(config.passes)) == set(config.passes)


@pytest.mark.parametrize("choice", [choice for choice in SHIPPED if choice.startswith(("search=", "submit="))])
def test_every_shipped_sweep_config_composes(choice):
    plugins = compose_sweep([choice])[0].hydra
    assert "optuna" in plugins.sweeper._target_ or "submitit" in plugins.launcher._target_


@pytest.mark.parametrize("preset", ["default", "none"])
def test_setting_an_option_enables_a_pass_with_no_plus(preset):
    def enabled(*overrides):
        return configured_passes(load_config([f"passes={preset}", *overrides]).passes)

    assert enabled("passes.fuse_all_reduce.bucket_mib=1")["fuse_all_reduce"].bucket_mib == 1
    assert "fuse_all_reduce" not in enabled(
        "passes.fuse_all_reduce.bucket_mib=1", "passes.fuse_all_reduce.enabled=false"
    )


def test_numbers_as_people_write_them():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/slow.yaml").write_text("# @package _global_\noptim: {lr: 1e-4}\n")
    config = load_config(["experiment=slow", "train.steps=1e3"], config_dir="mine")
    assert (config.optim.lr, config.train.steps, type(config.train.steps)) == (1e-4, 1000, int)


EXPERIMENT = "# @package _global_\n\n# Größe\ndata: {path: 日本語.txt}\noptim:\n  lr: 1e-4\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mine.yaml", EXPERIMENT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mine.YAML", f"\n\n{EXPERIMENT}\n\n".encode()),
        ("mine.yml", f"# About this file\n---\n{EXPERIMENT}".encode()),
    ],
)
def test_yaml_as_people_save_it(name, content):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment", name).write_bytes(content)
    assert load_config(["experiment=mine"], "conf") == load_config(["data.path=日本語.txt", "optim.lr=0.0001"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (EXPERIMENT.encode("utf-16"), "conf/experiment/mine.yaml is not UTF-8"),
        (EXPERIMENT.replace("  lr", "\tlr").encode(), '"conf/experiment/mine.yaml", line 6'),
        (b"defaults: [override /model: gpt2]", "must begin with the line '# @package _global_'"),
        (b"optim: {lr: 1}", "must begin with the line '# @package _global_'"),
    ],
)
def test_bad_yaml_is_refused_with_its_cause(content, message):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load_config(["experiment=mine"], "conf")


@pytest.mark.parametrize("path", ["my files/a,b=c (1).txt", "données/[x]'s.txt", "2024", "a\\b"])
def test_paths_need_no_quoting(path):
    assert load_config([f"data.path={path}"]).data.path == path


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [5, 10, 10, 10, 10, 10]), ("linear", [5, 10, 10, 8, 6, 4]), ("cosine", [5, 10, 10, 8.828, 6, 3.172])],
)
def test_rate_schedules(schedule, rates):
    optim = OptimConfig(lr=10, min_lr=2, warmup_steps=2, schedule=schedule)
    assert [learning_rate(optim, step, 6) for step in range(1, 7)] == pytest.approx(rates, abs=1e-3)


def test_the_docs_name_every_key():
    pages = "".join(path.read_text() for path in (REPOSITORY / "docs").glob("*.md"))
    leaves = [key.rpartition(".")[2] for key, _ in _keys(Config)]
    assert [leaf for leaf in leaves if not re.search(rf"`(\w+\.)*{leaf}[`=.]", pages)] == []


def test_the_config_example_in_the_docs():
    Path("conf/experiment").mkdir(parents=True)
    page = (REPOSITORY / "docs/configuration.md").read_text()
    Path("conf/experiment/book.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    config = load_config(["experiment=book"], config_dir="conf")
    assert (config.model.n_layer, config.parallel.pp, config.passes["sharding"]) == (12, 2, {"stage": 1})
