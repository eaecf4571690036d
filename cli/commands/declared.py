"""Give a command the flags that `targets/flags.py` and the back ends declare, when it is used."""

from typing import TYPE_CHECKING, Any, Literal

import typer
from typer.core import TyperCommand, TyperOption

if TYPE_CHECKING:
    from opcheck.targets.options import Option
    from opcheck.targets.registry import Group

_BACKENDS_GROUPS: "tuple[Group, ...]" = ("options", "settings")
_SHARES_FLAGS = {"accept": "scan", "compare": "patch", "reduce": "scan"}


class DeclaredCommand(TyperCommand):
    """`opcheck --help` lists commands without a context, so it looks for no plug-in."""

    def make_context(self, *arguments: Any, **keywords: Any) -> Any:
        from opcheck.targets.flags import flags_of

        leading = sum(p.param_type_name == "argument" or p.name == "target" for p in self.params)
        own = flags_of(self.name or "").values()
        self.params[leading:leading] = [_flag("flags", [option]) for option in own]
        for target in [param for param in self.params if param.name == "target"]:
            from opcheck.targets import registry

            assert isinstance(target, TyperOption) and target.help
            examples = (f"{b.name}@{b.example}" for b in registry.backends() if b.example)
            target.help = target.help.format(
                names=registry.spelled_out(),
                examples=", ".join(examples),
                plain=", ".join(registry.plain_names()),
            )
            for group in _BACKENDS_GROUPS[: 2 if self.name == "bench" else 1]:
                self._add_backends_flags(group)
        return super().make_context(*arguments, **keywords)

    def _add_backends_flags(self, group: "Group") -> None:
        from opcheck.cli.streams import remark
        from opcheck.targets import registry

        command = _SHARES_FLAGS.get(self.name or "", self.name)
        taken = {"--help", *(flag for param in self.params for flag in param.opts)}
        own = [registry.options_of(group, [backend]) for backend in registry.backends()]
        for name in registry.options_of(group):
            alike = [each[name] for each in own if name in each]
            if not any(command in option.commands for option in alike):
                continue
            if (group, command) == ("options", "bench") and name in registry.options_of("settings"):
                continue  # there it is a setting, of every target
            if alike[0].flag in taken:
                owner = registry.owners(name, group)[0]
                remark(f"note: {alike[0].flag} is opcheck's own flag, so {owner} cannot have it.")
            else:
                self.params.append(_flag(group, alike))


def _flag(group: str, alike: "list[Option]") -> TyperOption:
    """One flag for the declarations of one name, which several back ends may share."""
    from opcheck.targets import forms

    option = alike[0]
    words = list(dict.fromkeys(w for each in alike for w in each.choices or each.suggestions))

    def keep(context: Any, _: object, value: Any) -> None:
        if group == "flags" and value in ("", ("",)):  # such as a shell variable that is not set
            raise typer.BadParameter("it is empty")
        if value is not None and value is not False and value not in ("", ()):
            context.meta.setdefault(group, {})[option.name] = option.read(value)

    return TyperOption(
        param_decls=[f"{group}_{option.name}", *(option.spellings or [option.flag])],
        type={forms.COUNT: int, forms.NUMBER: float}.get(option.form),
        is_flag=option.form is forms.SWITCH,
        multiple=option.form.repeatable,
        metavar=option.metavar,
        help=" ".join(dict.fromkeys(each.help for each in alike)),
        autocompletion=(lambda *_: words or option.completions()) if option.metavar else None,
        expose_value=False,
        callback=keep,
    )


def given(context: typer.Context, group: "Group | Literal['flags']") -> dict[str, Any]:
    """The values that were typed: for `flags.py`, or the back ends' `options` or `settings`."""
    return dict(context.meta.get(group, {}))
