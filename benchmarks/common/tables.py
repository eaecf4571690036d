"""Lines of a Markdown table."""


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def heading(*titles: str) -> str:
    return f"\n{row(*titles)}\n{'|---' * len(titles)}|"
