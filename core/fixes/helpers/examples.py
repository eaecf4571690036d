"""Write a fix's examples."""


def at_opset(opset: int, *domains: str) -> str:
    """The header of an example that is not at opset 17, or that uses other domains."""
    others = "".join(f', "{domain}" : 1' for domain in domains)
    return f'<ir_version: {10 if opset < 23 else 11}, opset_import: ["" : {opset}{others}]>'
