"""The inspector at 80x24, under Textual's pilot and in tmux."""

import asyncio
import os
import queue
import shlex
import shutil
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from opcheck.cli.context.task import Task
from opcheck.cli.inspector.analyst import Done
from opcheck.cli.inspector.app import Inspector
from opcheck.cli.inspector.launch import open_browser
from opcheck.cli.inspector.panes import Pane
from opcheck.core.plan.planner import plan
from tests.support.cli import SPLIT, opcheck, write_hostile
from tests.support.models import write_model

BRANCHING = """(float[1,2,4,4] x, bool c) => (float[1,2,4,4] y) {
    ["before"] a = Relu(x)
    ["choose"] y = If(c) <
        then_branch = yes () => (float[1,2,4,4] t) { ["inner"] t = Neg(a) },
        else_branch = no () => (float[1,2,4,4] e) { ["other"] e = Abs(a) }
    >
}"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot, self.browser = app, pilot, app.browser

    async def press(self, *keys):
        """The text on the screen once the keys are answered and the planner is done."""
        await self.pilot.press(*keys)
        await self.app.workers.wait_for_complete()
        while not self.app.is_idle:
            assert self.app.failure is None
            await asyncio.sleep(0.02)
        await self.pilot.pause()
        panes = self.app.screen.query(Pane)
        return "\n".join(p.render_line(y).text for p in panes for y in range(p.size.height))


def drive(model, steps, target="dla"):
    async def session():
        path = write_model(Path(), model) if isinstance(model, str) else model
        app = Inspector(*open_browser(Task(path, (target,))))
        async with app.run_test(size=(80, 24)) as pilot:
            await steps(User(app, pilot))

    asyncio.run(asyncio.wait_for(session(), 120))


def test_the_first_screen_says_where_why_and_what_a_fix_does():
    async def steps(user):
        screen = await user.press()
        assert "partitions 2 → 1" in screen and "falls back to the GPU" in screen
        assert "y = HardSwish(x)" in screen and "Clip(" in screen
        now, _, patched = screen.splitlines()[1:4]
        assert "━" in now and "▇" in now and "▇" not in patched
        assert "source:" in await user.press("J", "J", "J")
        assert "in place of hardswish-to-clip" in await user.press("space")
        screen = await user.press("space")
        assert "partitions 2 → 2" in screen and "fix off" in screen
        assert "[cpu" in await user.press("t")
        assert "partitions 2 → 2" in await user.press("t", "t")  # the choice was kept
        assert "Unknown target" in await user.press("T", "x", "enter")
        assert "benchmark" in await user.press("question_mark")

    drive(SPLIT, steps)


def test_keys_follow_edges_enter_subgraphs_and_search():
    async def steps(user):
        async def chosen(*keys):
            await user.press(*keys)
            return user.browser.node.name

        assert await chosen("slash", *"if", "enter") == "choose"
        assert await chosen("i") == "inner"
        assert await chosen("left") == "before"
        assert await chosen("2") == "other"
        assert await chosen("o") == "choose"
        assert await chosen("backspace") == "other"
        assert await chosen("right") == "choose"
        assert "No node reads" in await user.press("right")
        assert "No node matches" in await user.press("slash", "z", "enter", "down", "space")

    drive(BRANCHING, steps, "cpu")


def test_sizes_can_be_given_and_an_approximate_fix_starts_off():
    async def steps(user):
        assert "Press s" in await user.press()
        assert "not a size" in await user.press("s", "!", "enter")
        screen = await user.press("s", "ctrl+u", *"n=1", "enter")
        assert "partitions 2 → 2" in screen and "approximate; off" in screen
        assert "partitions 2 → 1" in await user.press("space")
        assert user.browser.selection.choices.allow_approximate

    drive(SPLIT.replace("HardSwish", "Erf").replace("1,2,4,4", "n,2,4,4"), steps)


def test_w_writes_and_names_stay_text():
    async def steps(user):
        screen = await user.press()
        assert "[/b][red]\\x1b[2J" in screen and "\x1b" not in screen
        await user.press("slash", *"[/b]", "enter")
        assert "Wrote model.dla.onnx" in await user.press("w")
        assert user.app.written["dla"][1].is_file()

    drive(write_hostile(), steps)


def test_with_no_terminal_it_prints_the_summary():
    done = opcheck("inspect", write_model(Path(), SPLIT))
    assert done.code == 0 and "hardswish-to-clip" in done.out and "1x2x4x4" in done.out


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_in_a_real_terminal(tmp_path):
    def tmux(*words):
        command = ["tmux", "-u", "-f", os.devnull, "-S", "tmux.socket", *words]
        return subprocess.run(command, capture_output=True, encoding="utf-8").stdout

    def wait_for(words):
        for _ in range(150):
            if words in (screen := tmux("capture-pane", "-p")):
                return screen
            time.sleep(0.2)
        pytest.fail(screen)

    write_model(tmp_path, SPLIT.replace("HardSwish", "Neg"))
    command = f"NO_COLOR=1 PYTHONUTF8=1 {shlex.quote(sys.executable)} -m opcheck.cli inspect"
    tmux("new-session", "-d", "-x80", "-y24", "sh", "-c", f"{command}; echo left with $?; cat")
    try:
        assert "q quit" in wait_for("partitions 2 → 1")
        tmux("send-keys", "Space")
        wait_for("partitions 2 → 2")
        tmux("send-keys", "/sigm", "Enter")  # in one burst, as over a slow link
        wait_for("/sigm  1/1")
        tmux("send-keys", "q")
        assert "Findings" not in wait_for("left with 0")
    finally:
        tmux("kill-server")


def test_a_new_question_ends_the_plan_in_progress(monkeypatch):
    analyst, browser = open_browser(Task(write_model(Path(), SPLIT), ("dla",)))
    started, answers = threading.Event(), queue.SimpleQueue()

    def endless_on_dla(model, target, *others):
        while target.name == "dla":
            started.set()
            target.check_node(model.graph[0])
        return plan(model, target, *others)

    monkeypatch.setattr("opcheck.core.plan.preview.plan", endless_on_dla)
    analyst.start(answers.put)
    analyst.ask(browser.question)
    assert started.wait(60)
    analyst.ask(newer := replace(browser.question, spec="cpu"))
    while not isinstance(answer := answers.get(timeout=60), Done):
        pass
    analyst.stop()
    assert answer == Done(newer)
