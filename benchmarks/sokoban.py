"""Trains on Sokoban with SFT and then RL, and prints each stage's success on held-out levels.

`make sokoban` runs this. If it is stopped, the same command continues from the last checkpoint.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import roll

CONFIG = "sokoban_sft_rl"
SFT_STEPS = 60
SFT = [f"max_steps={SFT_STEPS}", "trainer.lr=2e-4", "trainer.warmup_steps=10"]
ALONE_STEPS = 70
ALONE = [f"max_steps={ALONE_STEPS}", "rollout.temperature=1"]  # an untrained model explores enough
EXPERT_SEED = 1000  # is added to the seed, so that the expert plays other levels than RL does


def success(run: str, step: int) -> str:
    """Returns the share of the evaluation's levels that were solved, with its standard error."""
    solved = [episode["metrics"]["success"] for episode in roll.read_episodes(run, step, "eval")]
    share = fmean(solved)
    return f"{100 * share:.1f} ± {100 * math.sqrt(share * (1 - share) / len(solved)):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=Path, default=Path("outputs/sokoban_sft_rl"))
    parser.add_argument("overrides", nargs="*", help="KEY=VALUE, unless a stage sets the key")
    args = parser.parse_args()
    folder, seconds = args.runs / f"seed-{args.seed}", {}

    def run(stage: str, command: str, *overrides: str) -> str:
        """Runs a `roll` command in a new process, unless the stage is done. Returns its folder."""
        output, record = folder / stage, folder / f"{stage}.json"
        given = [f"seed={args.seed}", f"output_dir={output}", *args.overrides, *overrides]
        if not record.exists():
            if command == "rollout":  # it can't continue
                shutil.rmtree(output, ignore_errors=True)
            start, words = time.monotonic(), ["roll", command, "--config-name", CONFIG, *given]
            if subprocess.run([sys.executable, "-m", *words]).returncode:
                sys.exit(f"The stage {stage} failed")
            record.write_text(json.dumps([given, time.monotonic() - start]))
        earlier, seconds[stage] = json.loads(record.read_text())
        if earlier != given:
            sys.exit(f"{output} was run with other settings. Give --runs a new folder.")
        return str(output)

    expert = ["sampler.backend=expert", "rollout.group_size=1", f"seed={args.seed + EXPERT_SEED}"]
    demos = run("demos", "rollout", *expert, "--train-steps=15")  # 240 episodes: one epoch
    sft = run("sft", "sft", f"sft.data={demos}", *SFT)
    both = run("sft_rl", "train", f"model.path={sft}/model")
    minutes = sum(seconds.values()) / 60  # without any attempt that was stopped
    alone = run("rl", "train", *ALONE)
    random = run("random", "rollout", "sampler.backend=random")
    greedy_sft, greedy_both = (
        run(
            f"{Path(each).name}_greedy", "rollout", f"model.path={each}/model", "eval.temperature=0"
        )
        for each in (sft, both)
    )
    steps = roll.load_config(CONFIG, args.overrides).max_steps
    rows = {
        "The untrained model": (alone, 0),
        "Random moves": (random, 0),
        "RL alone": (alone, ALONE_STEPS),
        "SFT alone": (both, 0),
        "SFT, then RL": (both, steps),
        "SFT alone, greedy": (greedy_sft, 0),
        "SFT, then RL, greedy": (greedy_both, 0),
    }
    print(f"| Policy | Solved, % (seed {args.seed}) |\n|---|---|")
    for name, evaluation in rows.items():
        print(f"| {name} | {success(*evaluation)} |")
    print(f"SFT and RL took {minutes:.0f} minutes. The model is in {both}/model")


if __name__ == "__main__":
    main()
