"""Finding episodes in `roll view`: search, filters, links, tasks, and what a sample keeps."""

import tracemalloc
from itertools import pairwise

import pytest
from viewing import drawn, edit, in_both_modes, listed, pick, recorded, served, texts, write

import roll
from roll.debug.recorded_run import RecordedRun
from roll.debug.view.index import Index, Row
from roll.debug.view.sample import choose

ERRORS = [f"train-{step}-toy-7-1" for step in (3, 9, 17, 22, 28)]
UNSOLVED = ["train-5-toy-2-0", "train-11-toy-19-3", "train-29-toy-0-2"]


@pytest.fixture
def large(run):
    """30 steps with a few failures, and 60 evaluation tasks: 0 is never solved, 1 only later."""
    model = roll.read_episodes(run, 1)[-1] | {"env": "toy"}
    model["turns"] = model["turns"][:1]

    def episode(split, step, group, member):
        id, is_eval = f"{split}-{step}-toy-{group}-{member}", split == "eval"
        unsolved = id in UNSOLVED or (is_eval and (group == 0 or (group == 1 and step < 20)))
        return model | {
            "id": id,
            "group": group,
            "member": member,
            "seed": group if is_eval else 1000 * step + group,
            "end": "error" if id in ERRORS else "terminated",
            "metrics": {} if unsolved else {"success": 1.0},
        }

    for file in (run / "episodes").iterdir():
        file.unlink()
    for step in range(1, 31):
        batch = [episode("train", step, *divmod(n, 4)) for n in range(80)]
        write(run / f"episodes/train-{step:06d}.jsonl", batch)
        if step % 2 == 0:
            batch = [episode("eval", step, n, 0) for n in range(60)]
            write(run / f"episodes/eval-{step:06d}.jsonl", batch)
    return run


def snapshot(page):
    values = drawn(page).locator("input, select").evaluate_all("all => all.map(one => one.value)")
    return values, texts(page, "#rows, .chosen h3, #pages, [aria-pressed=true], figcaption")


@in_both_modes
@pytest.mark.ci_cases("file")
def test_reload_a_link_and_back_give_the_same_view(show, trained):
    page = show(trained)
    start = snapshot(page)
    page.select_option("#split", "train")
    filtered = snapshot(page)
    page.locator("#q").press_sequentially("toy")
    searched = snapshot(page)
    page.locator("#rows button").nth(2).click()
    page.click("#together")
    page.click("#more summary:has-text('time')")
    last, link = snapshot(page), page.url
    assert len({str(each) for each in (start, filtered, searched, last)}) == 4
    page.reload()
    assert snapshot(page) == last
    page.go_back()
    for earlier in (searched, filtered, start):  # all of the typing is one step back
        page.go_back()
        assert snapshot(page) == earlier
    page.goto("about:blank")
    page.goto(link)
    assert snapshot(page) == last and page.locator("#detail").bounding_box()["y"] < 900

    page.goto(link.partition("#")[0] + "#step=77&run=5&start=99&episode=gone")
    assert "The episode gone" in texts(page, "#conversations")[0]
    assert page.input_value("#step") == "77" and not listed(page)
    page.goto(link.partition("#")[0] + "#episode=")
    page.reload()
    assert snapshot(page) == start


@in_both_modes
def test_search(show, run):
    episodes = recorded(run)
    said, seen = episodes[-1]["id"], episodes[7]["id"]

    def change(episode):
        if episode["id"] == said:
            episode["turns"][0]["action"] = 'It is "Café 4242".\n'
        if episode["id"] == seen:
            episode["final_observation"] = "No such café.\nAnswer: it\u2019s \\boxed"
        for turn in episode["turns"]:
            turn["logprobs"][0] = -0.4242

    edit(run, change)
    page = show(run)
    for phrase, ids in {
        f" {said} ": [said],
        "CAFé": [seen, said],
        'is "café': [said],
        "4242": [said],  # and not the log-probs
        "nanswer": [],  # the file has \nAnswer
        "2019s": [],  # and \u2019s
        "answer: it\u2019s": [seen],
        "boxed": [seen],
        "\\boxed": [seen],
        "logprobs": [],  # a key of the file
        "ValueError: boom": [e["id"] for e in episodes if e["end"] == "error"],
    }.items():
        page.fill("#q", phrase)
        assert listed(page) == ids, phrase


@in_both_modes
def test_the_reward_filter_takes_the_values_shown(show, run):
    rewards = dict(zip((e["id"] for e in recorded(run)), (2 / 3, -2 / 3, 0.03125), strict=False))
    edit(run, lambda episode: episode.update(reward=rewards.get(episode["id"], 0.0)))
    page = show(run)
    for id, shown in zip(rewards, texts(page, "#rows td:last-child"), strict=False):
        for typed in (shown, repr(rewards[id])):
            page.fill("#least", typed)
            page.fill("#most", typed)
            assert listed(page) == [id]


@in_both_modes
@pytest.mark.ci_cases("file")
def test_rare_failures_and_tasks(show, large):
    page = show(large)
    page.select_option("#end", "error")
    assert listed(page) == ERRORS
    page.click("#together")
    assert len(texts(page, "article")) == 4
    page.click("#clear")
    page.select_option("#split", "train")
    page.select_option("#success", "no")
    assert sorted(listed(page)) == sorted(ERRORS + UNSOLVED)

    cells = ["1", "1", "58", "3", "597"]  # a failed episode says nothing about its task
    assert texts(page, "#solving b") == cells
    page.locator("#solving b button").first.click()
    assert listed(page) == [f"eval-{step}-toy-0-0" for step in range(2, 31, 2)]
    page.click("#clear")
    pick(page, {"id": "eval-30-toy-1-0"})
    page.get_by_text("Follow this task").click()
    assert listed(page) == [f"eval-{step}-toy-1-0" for step in range(2, 31, 2)]


def test_a_sample_says_what_it_left_out(show, large):
    page = show(large)
    episodes = page.evaluate("data.samples[0].episodes.map(e => [e.split, e.step, e.seed])")
    assert 1990 < len(episodes) <= 2000
    assert f"a sample: {len(episodes):,} of 3,300 episodes" in page.inner_text("#notices")
    cells = texts(page, "#notices td")
    numbers = [int(cell.replace(",", "")) for cell in cells if cell[0].isdigit()]
    assert (sum(numbers[::2]), sum(numbers)) == (len(episodes), 3300)
    assert cells[cells.index("train, toy, error, success: no") + 1 :][:2] == ["5", "0"]
    tasks = [{seed for *at, seed in episodes if at == ["eval", n]} for n in range(2, 31, 2)]
    assert 10 < len(tasks[0]) < 60 and all(each == tasks[0] for each in tasks)

    notice = show(large, step=17).inner_text("#notices")
    assert "step 17" in notice and "sample" not in notice
    assert len(listed(page)) == 80


@served
def test_every_episode_is_reachable_when_served(show, large):
    page = show(large)
    assert not page.inner_text("#notices") and "of 3,300" in page.inner_text("#pages")
    page.select_option("#step", "18")
    assert listed(page) == [e["id"] for e in recorded(large) if e["step"] == 18]


def test_the_index_is_small_and_parses_no_turn_and_no_file_twice(large, monkeypatch):
    """What lets 500,000 episodes open in 10 s and 1 GB, which benchmarks/viewer.py measures."""
    for file in (large / "episodes").iterdir():
        file.write_bytes(file.read_bytes().replace(b'"turns": [', b'"turns": [not JSON'))
    index = Index(RecordedRun(str(large)))
    tracemalloc.start()
    try:
        index.refresh()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(index.rows) == 3300 and peak / 3300 * 500_000 < 0.5e9

    reads, read = [], index.read
    monkeypatch.setattr(index, "read", lambda batch: reads.append(batch) or read(batch))
    (large / "episodes/train-000031.jsonl").write_bytes(read(("train", 30)))
    index.refresh()
    assert (reads, len(index.rows)) == ([("train", 31)], 3380)


def row(split, step, group, size=250):
    return Row("", split, step, "a", group, group, "terminated", 0.0, "", 0, size)


@pytest.mark.parametrize(("episodes", "size"), [(400, 10**9), (10**9, 100_000)])
def test_either_budget_is_spread_over_the_run(episodes, size):
    rows = [row("train", step, 0) for step in range(1, 3001) for _ in range(4)]
    rows[4 * 1776].end, rows[4 * 1998].env, rows[4 * 2222].reward = "error", "b", -1.0
    chosen = choose(rows, episodes, size)
    kept = sorted({row.step for row in chosen})
    assert (len(chosen), len(kept)) == (400, 100) and {1, 1777, 1999, 2223, 3000} <= set(kept)
    assert max(b - a for a, b in pairwise(kept)) <= 64


def test_too_many_evaluations_keep_the_same_steps_for_each_task():
    rows = [row("eval", step, task) for step in range(1000) for task in range(9)]
    chosen = {(row.step, row.seed) for row in choose(rows, 400, 10**9)}
    steps, tasks = ({*each} for each in zip(*chosen, strict=True))
    assert len(chosen) == len(steps) * len(tasks) <= 400 and {0, 999} <= steps and len(tasks) > 1
