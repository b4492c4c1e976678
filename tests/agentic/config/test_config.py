"""Tests loading a config: overrides, interpolation, error messages and hidden secrets."""

import re
from functools import reduce
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf

from roll import ConfigError, load_config
from roll.config.messages import all_keys
from roll.config.schema import Config
from roll.config.secrets import Redactor

MINIMAL = "model: {path: some/model}\nenvs:\n  lake:\n    type: frozen_lake\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides):
        (tmp_path / "mine.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_config("mine", overrides)

    return load


def test_the_shipped_configs(load):
    ppo, grpo = load_config("ppo"), load_config("grpo")
    assert (ppo.algo.estimator, grpo.algo.estimator) == ("gae", "grpo")
    assert ppo.cluster.remote_train and ppo.output_dir.startswith("outputs/ppo/2")
    assert load_config("ppo", ["~cluster"]).cluster is None


def test_a_file_needs_only_a_model_and_envs_and_takes_any_override(load):
    assert load(MINIMAL, "~cluster").cluster is None
    overrides = ["cluster.remote_env=false", "envs.lake.args.size=8", "+trainer.betas=[0.5,0.6]"]
    config = load(MINIMAL, *overrides, "envs.two={type: frozen_lake}")
    assert (config.cluster.remote_env, config.cluster.remote_train) == (False, True)
    assert (config.envs["lake"].args, config.trainer.betas) == ({"size": 8}, (0.5, 0.6))
    assert list(config.envs) == ["lake", "two"]


def test_interpolation_reaches_defaults_and_vars(load):
    text = MINIMAL + "    args: {size: '${envs.lake.groups}'}\nvars: {n: 3}\nseed: ${vars.n}\n"
    config = load(text, "vars.n=5", "max_steps=${rollout.group_size}")
    assert (config.seed, config.max_steps, config.envs["lake"].args) == (5, 8, {"size": 8})


def test_interpolation_reaches_defaults_in_sections_that_have_none_as_a_whole(load):
    given = ["model.lora.alpha=4", "sweep.space={seed:[1]}", "cluster.env_workers=2"]
    keys = ["model.dtype", "model.lora.targets", "sweep.samples", "cluster.remote_env"]
    config = load(MINIMAL, *given, *(f"vars.v{n}=${{{key}}}" for n, key in enumerate(keys)))
    assert list(config.vars.values()) == ["auto", config.model.lora.targets, 1, True]


def test_defaults_lists_and_config_groups(load, tmp_path):
    (tmp_path / "trainer").mkdir()
    (tmp_path / "trainer/slow.yaml").write_text("lr: 0.1")
    (tmp_path / "trainer/fast.yaml").write_text("lr: 0.2")
    text = "defaults: [ppo, {trainer: slow}]\nseed: 4"
    assert (load(text).algo.estimator, load(text).seed, load(text).trainer.lr) == ("gae", 4, 0.1)
    assert load(text, "trainer=fast").trainer.lr == 0.2


def test_it_loads_inside_another_hydra_app(tmp_path):
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert load_config("ppo").exp_name == "ppo"
        assert hydra.compose(overrides=["+a=1"]) == {"a": 1}


CLEAN = MINIMAL + "output_dir: out\ntrainer:\n  lr: 0.000003\nalgo:\n  estimator: rloo\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "# My run\n---\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("0.000003", "3e-6"),
        CLEAN.replace("0.000003", "'3E-6'"),
        CLEAN.replace("rloo", "RLOO"),
        CLEAN + "rollout:\nvars:\n",
    ],
)
def test_a_file_as_people_save_it(load, text):
    assert load(text) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("rollout: {gropu_size: 4}", "", "Did you mean group_size"),
        ("", "rollout.gropu_size=4", "Did you mean group_size"),
        ("", "gropu_size=4", r"Did you mean rollout\.group_size"),
        ("", "lr=0.1", r"Did you mean trainer\.lr"),
        ("", "envs.lake.Max_Turns=4", "Did you mean max_turns"),
        ("", "~clustre", "Did you mean cluster"),
        ("", "rollout.group_size=1", "group_size must be at least 2"),
        ("", "rollout.temperature=0", r"rollout\.temperature.*greater than 0"),
        ("", "trainer.lr=nan", "finite"),
        ("", "max_steps=true", "max_steps"),
        ("", "max_steps=2.5", "max_steps"),
        ("", "rollout=3", "rollout needs `key: value` pairs"),
        ("", "sampler.backend=sglang", "supports 'auto', 'torch', 'vllm'"),
        ("", "model.lora.rnak=4", "Did you mean rank"),
        ("", "rollout.schedule=streaming", "supports 'batch' or 'stream'"),
        ("", "rollout.lag=1000000", "rollout.lag collects ahead make"),
        ("", "sampler.vllm.max-model-len=9", r"Use rollout\.max_context"),
        ("", "trainer.deepspeed.zero_optimization.stage=3", r"Use trainer\.zero_stage"),
        ("", "trainer.deepspeed.zero_optimisation.overlap_comm=true", "under zero_optimization"),
        ("", "trainer.deepspeed.offload_optimizer.device=cpu", "under zero_optimization"),
        ("", "trainer.deepspeed.zero_optimization=true", "needs `key: value` pairs"),
        ("", "cluster.resources.trainer.gpu=2", "GPUs follow from"),
        ("sweep: {space: {trainer.lr: 3}}", "", r"trainer\.lr needs a list"),
        ("sweep: {space: {seed: {loguniform: [0, 1]}}}", "", "above 0"),
        ("", "sweep.space.output_dir=[a,b]", "can't be swept"),
        ("", "envs.lake.groups=0", "nothing to train on"),
        ("", "envs.lake.template='{observaton}'", "Did you mean observation"),
        ("", "envs.lake.template='{observation.__class__}'", "is not a field"),
        ("", "envs.lake.template='{history}'", "needs manager: step"),
        ("", "seed=1,2", "override of seed"),
        ("", "seed", "KEY=VALUE"),
        ("", "~model", "model is required"),
        ("seed: ${nothing}", "", "nothing"),
        ("seed: ???", "", "seed"),
        ("seed: 1\nseed: 2", "", "duplicate key seed"),
        ("algo:\n\tgamma: 1", "", "line 6"),
        ("", "envs.lake.groups=10000000", "80,000,000 episodes, and the limit is 1,000,000"),
        ("", "envs.lake.eval_episodes=10000000", "the limit is 1,000,000"),
        ("", "cluster.env_workers=10000000", "10000"),
    ],
)
def test_a_mistake_is_named(load, text, override, message):
    with pytest.raises(ConfigError, match=message):
        load(MINIMAL + text, *[override] * bool(override))


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_in_another_encoding_is_named_as_such(tmp_path, encoding):
    (file := tmp_path / "mine.yaml").write_text(f"# café\n{MINIMAL}", encoding=encoding)
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load_config(file)


@pytest.mark.parametrize("text", ["", "- a\n- b", "words", MINIMAL.encode("utf-16")])
def test_a_file_that_is_no_config(load, text):
    with pytest.raises(ConfigError):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        "vars: &a {b: *a}",
        "vars: {a: " + "[" * 5000 + "]" * 5000 + "}",
        "vars: " + "{a: " * 300 + "1" + "}" * 300,
        "defaults: [mine]",
        "vars: {a: {b: '${vars.a}'}}",
        "vars:\n  a0: &a0 [x]\n"
        + "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)),
    ],
    ids=["anchor", "lists", "mappings", "defaults", "interpolation", "aliases"],
)
def test_a_file_with_no_end_gets_a_short_message(load, text):
    with pytest.raises(ConfigError) as error:
        load(MINIMAL + text)
    assert len(str(error.value)) < 600 and "mine.yaml" in str(error.value)


@pytest.mark.parametrize("file", ["run.YAML", "run.yml", "run.Yml"])
def test_any_spelling_of_the_suffix(load, tmp_path, file):
    (tmp_path / "base.yaml").write_text(CLEAN)
    (tmp_path / file).write_text("defaults: [base]")
    assert load_config(file) == load_config("run") == load(CLEAN)


def test_a_missing_file_suggests_a_name():
    with pytest.raises(ConfigError, match="Did you mean grpo"):
        load_config("gpro")


def test_a_config_error_shows_no_secret(load):
    with pytest.raises(ConfigError) as error:
        load(MINIMAL + "vars: {api_key: swordfish123}\nseed: ${vars.api_key}")
    assert "seed" in str(error.value) and "swordfish" not in str(error.value)


KEY = "a1b2c3d4e5f6a1b2c3d4e5f6a1b2c3d4"


@pytest.mark.parametrize(
    "config",
    [
        *({name: KEY} for name in ["apiKey", "OPENAI_KEY", "DB_PASS", "api_key_judge", "HF_TOKEN"]),
        {"api_keys": [KEY]},
        {"credentials": {"judge": KEY}},
        {"token": KEY, "copy": [f"x {KEY} y"]},
        {"url": f"https://me:p@{KEY}@host/path"},
        {"url": f"https://host/v1?api_key={KEY}"},
        {"header": f"Bearer {KEY}"},
        {"plain": f"sk-{KEY}"},
        {"plain": f"from-the-environment-{KEY[::-1]}"},
    ],
)
def test_secrets_are_found_by_name_by_form_and_by_value(config, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", f"from-the-environment-{KEY[::-1]}")
    written = str(Redactor(config)(config))
    assert "<hidden>" in written and KEY not in written and KEY[::-1] not in written


def test_harmless_values_are_kept():
    config = {
        "path": "/models/hf_SmolLM2-135M-Instruct",
        "stop_token": "</answer>",
        "max_token": 512,
        "pack_tokens": 10_000_000,
        "secret": 42,
        "answer_key": "solution",
        "contact": "mailto:bob@example.com",
        "envs": {"password": {"type": "games:Guess"}},
    }
    assert Redactor(config)(config) == config


def test_a_name_that_looks_like_a_number_stays_as_typed(load):
    config = load(MINIMAL, "exp_name=1.10", "output_dir=20261225_1430")
    assert (config.exp_name, config.output_dir) == ("1.10", "20261225_1430")


def test_a_section_can_be_dropped_beside_a_folder_of_its_name(load, tmp_path):
    (tmp_path / "cluster").mkdir()
    (tmp_path / "cluster/big.yaml").write_text("env_workers: 9")
    assert load(MINIMAL + "cluster: {}", "~cluster", "~trainer.lr").cluster is None


def test_the_docs_list_every_key_with_its_default():
    page = (Path(__file__).parents[3] / "docs/config.md").read_text().partition("## Keys")[2]
    documented = dict(re.findall(r"^\| `([\w.]+)` \| `?(.+?)`? \|", page, re.MULTILINE))
    paths = list(all_keys())
    leaves = [p for p in paths if not any(len(q) > len(p) and q[: len(p)] == p for q in paths)]
    assert sorted(documented) == sorted(".".join(path) for path in leaves)
    judge = {"base_url": "http://required", "model": "required", "rubric": "required"}
    required = {
        "model": {"path": "required", "lora": {}},
        "envs": {"NAME": {"type": "required", "judge": judge}},
        "algo": {"teacher": {"path": "required"}},
    }
    defaults = Config(**required, cluster={}, sweep={"early_stopping": {}}).model_dump(mode="json")
    defaults["envs"]["NAME"]["judge"]["base_url"] = "required"
    for key, text in documented.items():
        written = OmegaConf.to_container(OmegaConf.create(f"value: {text}"))["value"]
        assert written == reduce(dict.get, key.split("."), defaults), key
