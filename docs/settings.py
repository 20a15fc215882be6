"""Print docs/settings.md from the schema. `make docs` writes it."""

import json
import typing

from rollcast.settings.base import Settings
from rollcast.settings.data import DataSettings
from rollcast.settings.experiment import Experiment
from rollcast.settings.offline import DTSettings
from rollcast.settings.on_policy import PPOSettings
from rollcast.settings.sections import keys_by_section


def rows(schema, keys=None, prefix=""):
    for name, field in schema.model_fields.items():
        key = field.alias or name
        if keys is not None and key not in keys:
            continue
        kinds = typing.get_args(field.annotation) or [field.annotation]
        groups = [k for k in kinds if isinstance(k, type) and issubclass(k, Settings)]
        is_list = typing.get_origin(field.annotation) is list
        is_group = bool(groups) and float not in kinds and not is_list
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = "" if is_group or default is None else f"`{json.dumps(default)}`"
        text = " ".join(field.description.split())
        if typing.get_origin(field.annotation) is typing.Literal:
            text += f" One of {', '.join(f'`{kind}`' for kind in kinds)}."
        if is_group and groups[0].__doc__:
            text += f" {groups[0].__doc__}"
        yield f"| `{prefix}{key}` | {shown} | {text} |"
        if is_group:
            yield from rows(groups[0], prefix=f"{prefix}{key}.")


def table(title, lines):
    print(f"\n{title}\n\n| Key | Default | Meaning |\n|---|---|---|", *lines, sep="\n")


print(
    "# Settings\n\nGenerated from the schema by `make docs`. A key with no default is off or unset."
)
table("## The experiment file", rows(Experiment))
table("## `data`", rows(DataSettings, prefix="data."))
print("\nUnder `config`, the headings are the sections that `init_from.carry` can name.")
sections = {"PPO": keys_by_section(PPOSettings), "DT": keys_by_section(DTSettings)}
print("\n## `config` for every algorithm")
for section in [name for name, keys in sections["PPO"].items() if keys == sections["DT"].get(name)]:
    table(f"### {section}", rows(PPOSettings, sections["PPO"].pop(section)))
    del sections["DT"][section]
for name, schema in (("PPO", PPOSettings), ("DT", DTSettings)):
    print(f"\n## `config` for {name}")
    for section, keys in sections[name].items():
        table(f"### {section}", rows(schema, set(keys) - {"input_config"}))
