"""Reading curves and episodes in `roll view`, also by keyboard and in a narrow window."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
from tiny import make_tokenizer, read_metrics
from viewing import drawn, edit, in_both_modes, listed, pick, recorded, served, texts, write

import roll
from roll.debug.view.glossary import ENV_METRIC, meaning


def with_replies(episode, *replies, as_ids=True):
    encode = make_tokenizer().encode
    turns = []
    for reply in replies:
        ids = encode(reply["action"]) * as_ids
        tokens = {"reply_ids": ids, "logprobs": [-1.0] * len(ids)}
        turns.append(episode["turns"][0] | tokens | reply)
    return episode | {"turns": turns}


@pytest.fixture
def model(trained):
    return next(e for e in roll.read_episodes(trained, 2) if e["env"] == "toy")


def set_step_2(run, episodes):
    named = [e | {"id": f"train-2-toy-0-{n}", "member": n} for n, e in enumerate(episodes)]
    write(run / "episodes/train-000002.jsonl", named)
    return named


@pytest.mark.ci_cases("True")
@pytest.mark.parametrize("as_ids", [True, False])
def test_a_group_shows_the_chosen_episode_and_where_members_part(show, run, model, as_ids):
    def member(second, seen="Row 1"):
        turns = [{"action": "Up"}, {"action": second, "observation": seen}]
        return with_replies(model, *turns, as_ids=as_ids)

    members = [member("Up,Left")] * 12
    members[1], members[2] = member("Up,Down"), member("Up,Left", seen="Row 2")
    members = set_step_2(run, members)
    pick(page := show(run), members[7])
    page.click("#together")
    inner, outer = (
        page.locator(one).bounding_box() for one in ("article.chosen", "#conversations")
    )
    assert outer["x"] <= inner["x"] <= outer["x"] + outer["width"] - inner["width"] + 1
    assert texts(page, "article.chosen h3") == [f"{members[7]['id']} trained"]
    assert texts(page, "article:nth-child(2) .divergence") == ["Down"]
    assert page.locator("article:nth-child(3) .turn:nth-child(3) .prompt.divergence").count() == 1
    assert texts(page, ".comparison")[:2] == [
        "The same as the chosen episode",
        "Diverges from the chosen episode in turn 2",
    ]
    page.locator("#members").get_by_label("Next page").click()
    assert texts(page, "article h3") == [f"{e['id']} trained" for e in members[8:]]


@pytest.mark.ci_cases("True")
@pytest.mark.parametrize("as_ids", [True, False])
def test_reasoning_tool_calls_reward_parts_and_the_judge(show, run, model, as_ids):
    calls = [{"name": "add", "arguments": {"a": n}} for n in (1, 2)]
    turns = [
        {
            "action": "<think>Let me add.</think>Sure",
            "reasoning": "Let me add.",
            "tool_calls": calls,
        },
        {"action": "Up", "summary": True, "observation": "Summarise."},
        {"action": "Up", "observation": "one\ntwo", "version": 0, "record": [1, 2]},
    ]
    turns[2] |= {"malformed_calls": [{"name": "add", "error": "not JSON"}]}
    scored = {
        "rewards": {"correct": 1.0, "judge": -0.25},
        "group_scores": {"judge": {"score": 0.5, "reason": "Too curt.", "saw": 3}},
        "final_observation": "Error:\nmalformed",
    }
    [episode] = set_step_2(run, [with_replies(model, *turns, as_ids=as_ids) | scored])
    pick(page := show(run), episode)
    reply = page.locator(".reply").first
    assert reply.inner_text().split() == [
        "<think>",
        "reasoning,",
        "11",
        "characters",
        "</think>Sure",
    ]
    page.click(".reasoning summary")
    assert "Let me add." in reply.inner_text()
    assert texts(page, ".call > *") == [
        *('add {"a":1}', "one", 'add {"a":2}', "two"),
        *("malformed add: not JSON", "Error:\nmalformed"),
    ]
    call, result = (cell.bounding_box() for cell in page.locator(".call > *").all()[:2])
    assert call["y"] == result["y"] and call["x"] < result["x"]
    assert texts(page, ".head .parts span")[1:] == ["correct 1", "judge -0.25"]
    assert texts(page, ".note") == ['judge 0.5: Too curt. {"saw":3}', "record: [1,2]"]
    assert ["staleness 1" in facts for facts in texts(page, ".turn .facts")] == [False, False, True]


@in_both_modes
@pytest.mark.ci_cases("file")
def test_a_nan_step_and_a_file_cut_short(show, run):
    update = {"policy/loss": 1.0, "policy/grad_norm": 2.0, "policy/lr": 0.1, "train/reward": 0.5}
    rows = [{"step": step} | update for step in range(1, 21)]
    del rows[6]["policy/grad_norm"]  # as roll logs a NaN
    rows[11]["train/reward"] = math.nan
    rows[15] = {"step": 16, "train/reward": 0.5}  # had nothing to train on
    write(run / "metrics.jsonl", rows)
    whole, file = recorded(run), run / "episodes/train-000002.jsonl"
    last = json.loads(file.read_text().splitlines()[-1])["id"]
    file.write_bytes(file.read_bytes()[:-40])
    page = show(run)
    marked = "NaN or infinity at step 7 (policy/grad_norm) step 12 (train/reward), marked in red."
    assert marked in texts(page, ".finding") and not texts(page, ".healthy")
    chart = page.locator("figure", has_text="policy/grad_norm")
    paths = [chart.locator(path).get_attribute("d") for path in (".line", ".nan")]
    assert [path.count("M") for path in paths] == [2, 2]
    for key in ["Home", *["ArrowRight"] * 6]:
        chart.locator("svg").press(key)
    assert chart.locator(".readout").text_content() == "step 7 not finite"
    assert "left out: 1, in episodes/train-000002.jsonl" in page.inner_text("#notices")
    assert listed(page) == [e["id"] for e in whole if e["id"] != last]


def test_the_keyboard_reaches_charts_episodes_and_tokens(show, trained):
    page, press = show(trained), lambda *keys: [*map(page.keyboard.press, keys)]

    def tab_to(selector):
        for _ in range(99):
            press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab doesn't reach {selector}")

    tab_to("svg")
    press("ArrowLeft")
    shown = re.match(r"step 1train (\S+)eval", texts(page, ".readout")[0])
    assert float(shown[1]) == pytest.approx(read_metrics(trained)[1]["train/reward"], rel=1e-3)
    press("Enter")
    assert page.input_value("#step") == "1"
    episodes = roll.read_episodes(trained, 1)
    at, episode = next((n, e) for n, e in enumerate(episodes) if n and e["turns"])
    tab_to(f"#rows tr:nth-child({at + 1}) button")
    press("Enter")
    tab_to(".reply")
    press("End")
    assert texts(page, ".turn .readout")[0].endswith(f"id {episode['turns'][0]['reply_ids'][-1]}")

    page.locator("#more summary").first.press("Enter")  # the focus survives the new drawing
    assert page.evaluate("document.activeElement.matches('details[open] > summary')")


def test_several_runs_also_in_a_narrow_window(show, run, tmp_path):
    other = shutil.copytree(run, tmp_path / "sweep/copy")
    config = (other / "config.yaml").read_text()
    (other / "config.yaml").write_text(config.replace("lr: 0.02", "lr: 0.5"))
    write(other / "metrics.jsonl", [row | {"train/reward": 7.0} for row in read_metrics(run)[1:]])
    (other / "episodes/eval-000000.jsonl").unlink()
    page = show(run, other)
    names = [f"{tmp_path.name}/copy", "sweep/copy"]
    assert [cell.strip() for cell in texts(page, "#differences th")] == ["Key", *names]
    assert texts(page, "#differences td") == ["trainer.lr", "0.02", "0.5"]
    reward = page.locator("figure").first
    assert reward.locator(".line").count() == 4 and "sweep/copy train 7" in reward.text_content()
    page.select_option("#run", label="sweep/copy")
    assert listed(page) == [e["id"] for e in recorded(other)]

    page.set_viewport_size({"width": 400, "height": 800})
    page.click("#together")
    page.click("#more summary:has-text('layers')")
    overflowing = """all => all.filter(node => !node.closest("#conversations *, .scrolls *")
        && node.getBoundingClientRect().right > 400).map(node => node.outerHTML.slice(0, 60))"""
    assert page.locator("body *").evaluate_all(overflowing) == []
    assert page.locator("#rows td").first.bounding_box()["height"] < 45


@pytest.fixture
def many_metrics(run):
    many = {f"m{n}": n / 7 for n in range(10_000)}
    logged = {f"train/{env}{name}": x for name, x in many.items() for env in ("", "toy/")}
    write(run / "metrics.jsonl", [row | logged for row in read_metrics(run)])
    edit(run, lambda episode: episode["metrics"].update(many))
    return run


def test_ten_thousand_metrics_make_a_page_of_the_usual_size(show, trained, many_metrics, tmp_path):
    show(trained)
    usual = (tmp_path / "page.html").stat().st_size
    page = show(many_metrics)
    assert (tmp_path / "page.html").stat().st_size < 1.5 * usual
    assert re.search(r"19,9\d\d env metrics are left out", page.inner_text("#more"))
    assert re.search(r"and 9,97\d more metrics", page.inner_text(".head"))
    page.fill("#metric", "toy/turns")  # roll's own metrics are all kept
    assert texts(page, "figcaption") == ["train/toy/turns", "eval/toy/turns"]


@served
@pytest.mark.full
def test_every_metric_is_reachable_when_served(show, many_metrics):
    (page := show(many_metrics)).fill("#metric", "m9999")
    assert texts(page, "figcaption") == ["train/m9999", "train/toy/m9999"]


def test_staleness_idle_time_and_reward_parts_are_key_charts(show, run):
    row = {"staleness/mean": 1.5, "staleness/max": 3, "train/toy/reward/tidy": 0.25}
    row |= {"time/step": 8.0, "time/trainer_idle": 6.0, "time/sampler_idle": 2.0}
    write(run / "metrics.jsonl", [{"step": 1} | row])
    page = show(run)
    assert dict(zip(texts(page, "figcaption"), texts(page, "figure .readout"), strict=True)) == {
        "staleness": "max 3mean 1.5",
        "idle share": "sampler 0.25trainer 0.75",
        "train/toy/reward parts": "tidy 0.25",
    }
    assert "The bottleneck is the samplers" in page.inner_text(".speed")


def test_each_chart_says_what_it_means(show, trained):
    (page := show(trained)).fill("#metric", "/")
    meanings = dict(zip(texts(page, "figcaption"), texts(page, "figure > small"), strict=True))
    assert len(meanings) > 100 and all(meanings.values())
    of_envs = {title.split("/")[-1] for title, text in meanings.items() if text == ENV_METRIC}
    assert of_envs <= {name for episode in recorded(trained) for name in episode["metrics"]}
    assert drawn(page).locator("figure > small").first.is_visible()

    manual = (Path(roll.__file__).parents[1] / "docs/runs.md").read_text()
    documented = re.findall(r"`((?:policy|critic|tokens|time|queue|train)/[a-z_/]+)`", manual)
    assert [name for name in documented if meaning(name, []) in ("", ENV_METRIC)] == []


def test_an_envs_metric_is_not_explained_as_the_doctors_of_the_same_name():
    titles = ["train/count", "train/toy/count", "eval/toy/stderr"]
    assert [meaning(title, ["toy"]) for title in titles] == [ENV_METRIC] * 3
    assert meaning("episodes/train/toy/count", ["toy"]) == "Number of episodes in the batch."
    assert meaning("eval/toy/pass@4_stderr", ["toy"]).startswith("Standard error")
    assert "failure_reward" in meaning("train/toy/agent_raised", ["toy"])
