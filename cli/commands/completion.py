"""What the shell offers after a flag. Each function imports only when Tab is pressed."""


def targets(incomplete: str) -> list[str]:
    from opcheck.targets.registry import TARGET_NAMES, releases

    name, at, _ = incomplete.partition("@")
    if not at or name not in TARGET_NAMES:
        return list(TARGET_NAMES)
    return [f"{name}@{v}" for r in releases(name) for v in (r.version, *r.aliases)]


def fixes() -> list[str]:
    from opcheck.cli.catalog import repairs

    return [repair.name for repair in repairs()]


def topics() -> list[str]:
    from opcheck.cli.catalog import topic_names

    return topic_names()
