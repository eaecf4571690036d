"""The inspector's main screen: keys in, lines out."""

import shlex
import sys
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.message import Message

from opcheck.cli.context.last_run import FileState
from opcheck.cli.context.task import Task, remember
from opcheck.cli.inspector import overview
from opcheck.cli.inspector.analyst import About, Analyst, Answer, Done, Question, Widest
from opcheck.cli.inspector.browser import TABS, Browser
from opcheck.cli.inspector.details import details
from opcheck.cli.inspector.dialogs import CommandScreen, Help, Prompt
from opcheck.cli.inspector.look import ACCENT, SOFT, WARN
from opcheck.cli.inspector.panes import Pane
from opcheck.cli.inspector.rows import row_text
from opcheck.cli.inspector.survey import Judgement, Outlook
from opcheck.cli.render.console import styled
from opcheck.cli.text import plain
from opcheck.core.errors import OpcheckError
from opcheck.core.patch import default_output
from opcheck.core.plan.choices import Choices
from opcheck.targets.flags import SampleFlags
from opcheck.targets.invocation import Invocation
from opcheck.targets.patching import target_of, with_chosen_fixes, without_idle
from opcheck.targets.registry import name_of

KEYS = {
    "up,k": "move(-1)",
    "down,j": "move(1)",
    "pageup": "page(-1)",
    "pagedown": "page(1)",
    "home,g": f"move({-sys.maxsize})",
    "end,G": f"move({sys.maxsize})",
    "tab": "tab(1)",
    "shift+tab": "tab(-1)",
    "enter": "open",
    "left,h": "walk('go_upstream')",
    "right,l": "walk('go_downstream')",
    "i": "walk('go_inside')",
    "o": "walk('go_outside')",
    "backspace": "walk('go_back')",
    "n": "finding(1)",
    "N": "finding(-1)",
    "J,shift+down": "read_on(5)",
    "K,shift+up": "read_on(-5)",
    "slash": "search",
    "escape": "clear_search",
    "space": "toggle_fix",
    "t": "next_target",
    "T": "type_target",
    "s": "type_shapes",
    "w": "write",
    "b": "bench",
    "question_mark": "help",
    "q": "leave",
    "ctrl+c,ctrl+q": "quit",
    **{str(number): f"link({number})" for number in range(1, 10)},
}
HINTS = "Tab:list ←→:edges /:search Space:fix t:target w:write b:bench ?:help q:quit"
DEAD_ENDS = {
    "go_upstream": "No node feeds this one.",
    "go_downstream": "No node reads this one.",
    "go_inside": "This holds no subgraph.",
    "go_outside": "This is the main graph.",
    "go_back": "This is where you began.",
}


class Answered(Message):
    def __init__(self, answer: Answer) -> None:
        super().__init__()
        self.answer = answer


class Inspector(App[None], inherit_bindings=False):
    TITLE = "opcheck inspect"
    CSS_PATH = "inspector.tcss"
    ENABLE_COMMAND_PALETTE = False
    # Priority bindings act before the next key is read, so typing ahead into a prompt works.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(keys, action, priority=True) for keys, action in KEYS.items()
    ]

    def __init__(self, analyst: Analyst, browser: Browser) -> None:
        super().__init__()
        self.analyst, self.browser = analyst, browser
        self.asked = browser.question
        self.is_idle = False
        self.failure: Exception | None = None
        self.written: dict[str, tuple[Task, Path]] = {}
        self.top, self.list, self.details, self.keys = map(
            Pane, ("overview", "list", "details", "keys")
        )
        self.strips = overview.Strips()

    def compose(self) -> ComposeResult:
        yield self.top
        yield Horizontal(self.list, self.details)
        yield self.keys

    def on_mount(self) -> None:
        self.analyst.start(lambda answer: self.post_message(Answered(answer)))
        self.analyst.ask(self.asked)

    def on_unmount(self) -> None:
        self.analyst.stop()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action == "quit" or len(self.screen_stack) == 1

    def on_answered(self, message: Answered) -> None:
        answer, browser, problem = message.answer, self.browser, ""
        if isinstance(answer, Judgement) and answer is not browser.judgement:
            browser.show(answer)
            if (answer.spec, browser.task.shapes) == (self.asked.spec, self.asked.shapes):
                self.ask(browser.question)  # with the fixes chosen earlier for this target
        elif isinstance(answer, Outlook):
            browser.learn(answer)
        elif isinstance(answer, About):
            browser.about[answer.shapes] = answer.about
        elif isinstance(answer, Widest):
            browser.learn(answer.outlook, widest=True)
        elif isinstance(answer, Done) and answer.question == self.asked:
            self.is_idle, self.asked = True, browser.question
            if isinstance(answer.error, OpcheckError):
                problem = str(answer.error)
            elif answer.error:
                self.failure = answer.error
                self.exit()
        self.draw(problem or None, moved=False)

    def ask(self, question: Question) -> None:
        self.asked, self.is_idle = question, False
        self.analyst.ask(question)

    def on_pane_resized(self) -> None:
        self.draw(None, moved=False)

    def on_pane_clicked(self, click: Pane.Clicked) -> None:
        if click.pane is self.list and click.line == self.browser.cursor:
            self.action_open()
        elif click.pane is self.list:
            self.action_move(click.line - self.browser.cursor)
        elif click.pane is self.top and click.line in (1, 2, 3):
            self.browser.go(self.strips.node_at(click.column))
            self.draw()

    def draw(self, remark: str | None = "", moved: bool = True) -> None:
        """`remark` takes the place of the hints; None leaves whichever is there."""
        browser, width = self.browser, self.top.size.width
        title = overview.title(browser, self.asked.spec, width)
        self.top.show_lines([title, *self.strips.lines(browser, width), overview.totals(browser)])
        self.list.show(len(browser.rows), self.list_line, browser.cursor)
        tabs = [(f"[{t}]", f"bold {ACCENT}") if t == browser.tab else (t, SOFT) for t in TABS]
        place = f"{min(browser.cursor + 1, len(browser.rows)):,}/{len(browser.rows):,}"
        searched = f"/{browser.query}  " if browser.query and browser.tab == "Nodes" else ""
        self.list.label(Text(" ").join(map(styled, tabs)), styled(searched, place))
        self.details.top = 0 if moved else self.details.top
        self.details.show_paragraphs(details(browser, self.details.size.width))
        self.action_read_on(0)
        if remark is not None or not self.keys.count:
            self.show_remark(remark or "")

    def show_remark(self, remark: str) -> None:
        gap = " " * (self.size.width >= 90)
        pairs = (hint.split(":") for hint in HINTS.split())
        hints = [
            part for key, word in pairs for part in ((f" {key}", "bold"), (f" {word}{gap}", SOFT))
        ]
        said = styled((remark, WARN)).wrap(self.console, max(self.size.width - 2, 8))
        lines = [Text(" ") + text for text in said] if remark else [styled(*hints)]
        self.keys.styles.height = len(lines)
        self.keys.show_lines(lines)

    def list_line(self, index: int) -> Text:
        chosen, width = index == self.browser.cursor, self.list.size.width
        text = Text(">" if chosen else " ") + row_text(
            self.browser, self.browser.rows[index], width - 2
        )
        if chosen:
            text.truncate(width, pad=True)
            text.stylize_before("bold on #27405f")
        return text

    def action_move(self, rows: int) -> None:
        self.browser.move(rows)
        self.draw()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * (self.list.size.height - 1))

    def action_tab(self, step: int) -> None:
        self.browser.turn_tab(step)
        self.draw()

    def action_open(self) -> None:
        self.browser.open_or_enter()
        self.draw()

    def action_walk(self, move: str) -> None:
        self.draw("" if getattr(self.browser, move)() else DEAD_ENDS[move])

    def action_link(self, number: int) -> None:
        links = self.browser.links()
        self.draw("" if self.browser.go(next(iter(links[number - 1 :]), None)) else "No such link.")

    def action_finding(self, step: int) -> None:
        self.draw("" if self.browser.go_to_finding(step) else "No node is refused.")

    def action_read_on(self, lines: int) -> None:
        pane = self.details
        pane.shift(lines)
        below = pane.count - pane.top - pane.size.height
        pane.label(Text(), Text("J: more" if below > 0 else "K: up" * bool(pane.top)))

    async def action_search(self) -> None:
        def search(text: str | None) -> None:
            self.browser.search(text or "")
            self.draw()

        await self.push_screen(Prompt("Search", typed=search), search)

    def action_clear_search(self) -> None:
        if self.browser.query:
            self.browser.search("")
        self.draw()

    def action_toggle_fix(self) -> None:
        browser = self.browser
        if browser.row and browser.row.kind == "faster":
            browser.selection.faster ^= True
        elif switch := browser.switch_at(browser.row):
            browser.selection.toggle(switch)
        else:
            self.draw("No fix here to turn on or off." if self.is_idle else "Still planning.")
            return
        self.ask(browser.question)
        self.draw()

    def action_next_target(self) -> None:
        names = list(self.browser.specs)
        asked = name_of(self.asked.spec)
        here = names.index(asked) if asked in names else -1
        self.change(spec=self.browser.specs[names[(here + 1) % len(names)]])

    async def action_type_target(self) -> None:
        def choose(text: str | None) -> None:
            self.change(spec=text and text.strip())

        prompt = Prompt("Target, such as cpu@1.16, dml or dla@jetpack5")
        await self.push_screen(prompt, choose)

    async def action_type_shapes(self) -> None:
        def bind(text: str | None) -> None:
            try:
                self.change(shapes=None if text is None else tuple(shlex.split(text)))
            except ValueError as error:
                self.draw(f"{error}.")

        survey = self.browser.survey
        value = " ".join(
            w if " " not in w else shlex.quote(w) for w in survey.shapes + survey.free_inputs
        )
        await self.push_screen(
            Prompt("Sizes, such as x=1x3x224x224 or batch=1", plain(value)), bind
        )

    def change(self, spec: str | None = None, shapes: tuple[str, ...] | None = None) -> None:
        spec, shapes = spec or self.asked.spec, self.asked.shapes if shapes is None else shapes
        same = (spec, shapes) == (self.browser.judgement.spec, self.browser.task.shapes)
        self.ask(self.browser.question if same else Question(shapes, spec, Choices()))
        self.draw()

    def action_write(self) -> None:
        task = with_chosen_fixes(self.browser.task, self.browser.selection.choices)
        task = without_idle(task, task.config.flags)
        output = task.flags["output"] or default_output(task.model, target_of(task))
        old = FileState.now(output) if output.is_file() else None

        def finished(code: int) -> None:
            if code in (0, 1) and output.is_file() and FileState.now(output) != old:
                self.written[self.browser.report.target] = task, output

        self.push_screen(
            CommandScreen("Verify and write", [*task.words("patch"), "--yes"], finished)
        )

    def action_bench(self) -> None:
        task, output = self.written.get(self.browser.report.target, (self.browser.task, None))
        words = task.bench_words(output, remembered=remember(task, output))
        sampled = {name: task.flags[name] for name in SampleFlags.__annotations__}
        words += Invocation(task.model, flags=sampled, preset=task.preset).flag_words("bench")
        heading = "Benchmark" if output else "Benchmark of the original alone: w writes the patch"
        self.push_screen(CommandScreen(heading, words, lambda code: None))

    async def action_help(self) -> None:
        await self.push_screen(Help())

    def action_leave(self) -> None:
        self.exit()
