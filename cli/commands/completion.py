"""What the shell offers after a flag. Each function imports only when Tab is pressed."""


def targets(incomplete: str) -> list[str]:
    from opcheck.targets.registry import installed

    name, at, _ = incomplete.partition("@")
    known = installed().backends
    if not at or name not in known:
        return list(known)
    return [f"{name}@{v}" for r in known[name].releases() for v in (r.version, *r.aliases)]


def topics() -> list[str]:
    from opcheck.cli.catalog import topic_names

    return topic_names()
