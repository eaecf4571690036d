"""A result of the Python API as its command's screen: for `repr`, and as HTML for a notebook."""

import io

from opcheck.cli.context.config import Config
from opcheck.cli.render import comparison
from opcheck.cli.render.bench import print_bench
from opcheck.cli.render.console import WIDEST, Output
from opcheck.cli.render.diff import add_diff
from opcheck.cli.render.info import add_info
from opcheck.cli.render.patch import add_patch
from opcheck.cli.render.scan import add_scan
from opcheck.cli.render.screen import Screen
from opcheck.cli.render.verify import print_verify
from opcheck.core.bench.results import BenchResult
from opcheck.core.describe.entries import DiffResult, ModelInfo
from opcheck.core.results import PatchResult, ScanResult, VerifyResult
from opcheck.targets.comparing import CompareResult

_PAGE = '<pre style="line-height: 1.3; overflow-x: auto">{code}</pre>'


def screen_of(result: object, as_html: bool) -> str:
    out = Output(file=io.StringIO(), width=WIDEST, record=True, force_jupyter=False)
    screen = Screen(out, where_the_rest_is="The result's fields hold")
    match result:
        case ModelInfo():
            add_info(screen, result)
        case DiffResult():
            add_diff(screen, result)
        case ScanResult():
            add_scan(screen, result, Config())
        case PatchResult():
            add_patch(screen, result, Config(), dry_run=False)
        case VerifyResult():
            print_verify(out, result)
        case BenchResult():
            print_bench(out, result)
        case CompareResult():
            targets = [row.target for row in result.rows]
            comparison.add_heading(screen, result.model, targets)
            for number, row in enumerate(result.rows, 1):
                comparison.add_row(screen, number, row, targets)
            screen.gap()
            comparison.add_commands(screen, result.rows)
    screen.show()
    if as_html:
        return out.export_html(code_format=_PAGE, inline_styles=True)
    return out.export_text().rstrip()
