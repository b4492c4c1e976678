"""`roll view --follow`: the server, and the page of a run that is training."""

import json
import os
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from tiny import read_metrics
from viewing import listed, recorded, served, texts, write

from roll.cli.main import main


@served
def test_the_page_follows_new_steps_and_a_resume(show, run, tmp_path):
    metrics, later = read_metrics(run), [*run.glob("episodes/*-000002.jsonl")]
    write(run / "metrics.jsonl", metrics[:2])
    for file in later:
        file.rename(tmp_path / file.name)
    page = show(run)
    assert "step 1 of 2 (following)" in page.inner_text("#facts")
    page.fill("#q", "window")
    before = listed(page)
    page.locator(".reply").first.press("Home")

    for file in later:
        (tmp_path / file.name).rename(file)
    page.locator("#step option", has_text="2").wait_for(state="attached")
    write(run / "metrics.jsonl", metrics)  # a step's metrics come after its episodes
    page.get_by_text("step 2 of 2").wait_for()
    assert listed(page) == [e["id"] for e in recorded(run) if e["env"] == "window"] != before
    assert page.locator(".token.current").count() == 1  # the open episode was left alone

    (run / "episodes/eval-000002.jsonl").unlink()
    again = [e | {"env": "other", "id": e["id"].replace("window", "other")} for e in recorded(run)]
    write(run / "episodes/train-000002.jsonl", [e for e in again if e["step"] == 2])
    write(run / "metrics.jsonl", metrics[:2])
    page.get_by_text("step 1 of 2").wait_for()
    assert listed(page) == before and "other" in texts(page, "#env option")


@served
def test_an_answer_that_a_poll_overtakes_is_replaced(show, run):
    page = show(run)
    page.evaluate("""() => {
        const fetchNow = fetch;
        window.fetch = async (url) => {
            const response = await fetchNow(url);
            if (url.startsWith("/list") && !window.release) {
                await new Promise((resolve) => (window.release = resolve));
            }
            return response;
        };
    }""")
    page.select_option("#split", "train")
    page.wait_for_function("() => Boolean(window.release)")
    before = page.evaluate("latestStamp")
    (run / "episodes/train-000001.jsonl").unlink()
    page.wait_for_function("before => latestStamp !== before", arg=before)
    page.evaluate("release()")
    assert listed(page) == [e["id"] for e in recorded(run) if e["id"].startswith("train")]


def test_the_command_serves_only_loopback_and_its_own_host(trained):
    command = [sys.executable, "-m", "roll", "view", trained, "--follow"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"BROWSER": "true"}
    ) as process:
        try:
            port = urlsplit(process.stdout.readline()).port

            def get(path, host=f"127.0.0.1:{port}"):
                connection = HTTPConnection("127.0.0.1", port, timeout=60)
                connection.request("GET", path, headers={"Host": host})
                return (response := connection.getresponse()).status, response.read()

            sockets = psutil.Process(process.pid).net_connections()
            assert [tuple(each.laddr) for each in sockets] == [("127.0.0.1", port)]
            assert json.loads(get("/list?run=0")[1])["matches"] == len(recorded(trained))
            assert get("/", "localhost:8000")[0] == 200  # as through a tunnel
            for host in ("example.org", f"localhost.example.org:{port}", ""):
                assert get("/", host)[0] == get("/list?run=0", host)[0] == 403
            assert get("/config.yaml")[0] == 404
            assert get("/list?run=1")[0] == get("/list?run=0&step=x")[0] == 400
            assert main(["view", str(trained), "--follow", "--port", str(port)]) == 2
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize("flags", ["--follow --step 1", "--follow --out a.html", "--port 8000"])
def test_flags_that_dont_go_together(trained, flags, capsys):
    assert main(["view", str(trained), *flags.split()]) == 2
    assert "--follow" in capsys.readouterr().err
