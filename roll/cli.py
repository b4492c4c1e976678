"""The `roll` command."""

import argparse
import signal
import sys
import traceback
from bdb import BdbQuit
from pathlib import Path

import roll
from roll.errors import ConfigError, RunError


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="roll", description="Reinforcement learning for LLM agents over many turns."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="train a model in one or more envs",
        epilog="Example: roll train --config-name ppo seed=1 trainer.lr=1e-5 '~cluster'",
    )
    train.add_argument(
        "--config-name",
        "--config_name",
        required=True,
        metavar="NAME",
        help="a YAML file's name or path; ppo, grpo, gpu_1 and gpu_2x8 are shipped",
    )
    train.add_argument(
        "--config-path",
        "--config_path",
        metavar="DIR",
        help="its folder (default: the current one, then ./configs, then the shipped configs)",
    )
    train.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    # argparse takes one run of positionals; overrides on the far side of a flag are left over.
    args, rest = parser.parse_known_args(argv)
    if flags := [word for word in rest if word.startswith("-")]:
        train.error(f"unknown option {flags[0]}; write an override as KEY=VALUE")
    name = args.config_name
    if args.config_path:
        name = Path(args.config_path).expanduser().absolute() / name
    return _train(name, args.overrides + rest)


def _train(name: str | Path, overrides: list[str]) -> int:
    from roll.config.secrets import Redactor

    # A scheduler's SIGTERM gets the same orderly stop as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    redact = Redactor({})
    try:
        config = roll.load_config(name, overrides)
        redact = Redactor(config.model_dump())
        roll.train(config)
    except (ConfigError, RunError) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except (KeyboardInterrupt, BdbQuit):
        print("Stopped before the last step, so no model was saved.", file=sys.stderr)
        return 1
    except Exception:
        print(redact(traceback.format_exc()), file=sys.stderr)
        return 1
    return 0
