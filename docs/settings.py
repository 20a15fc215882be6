"""Print docs/settings.md from the schema. `make docs` writes it."""

import json
import typing

from rollcast import registry
from rollcast.algorithms.dynamics.settings import DynamicsSettings
from rollcast.settings.data import DataSettings
from rollcast.settings.experiment import Experiment
from rollcast.settings.sections import keys_by_section

BUILT_IN = {each.name: each.settings_class for each in registry.descriptions()}


def rows(schema, keys=None, prefix=""):
    for name, field in schema.model_fields.items():
        key = field.alias or name
        if keys is not None and key not in keys:
            continue
        group = schema.group_at(key)
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = (
            ""
            if default is None or (group and not isinstance(default, str))
            else f"`{json.dumps(default)}`"
        )
        text = " ".join(field.description.split())
        if typing.get_origin(field.annotation) is typing.Literal:
            choices = typing.get_args(field.annotation)
            text += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
        if group and group.__doc__:
            text += f" {group.__doc__}"
        yield f"| `{prefix}{key}` | {shown} | {text} |"
        if group:
            is_model = issubclass(group, DynamicsSettings)  # its keys are ForwardDynamics's
            own = set(group.names()) - set(DynamicsSettings.names() if is_model else ())
            yield from rows(group, own, prefix=f"{prefix}{key}.")


def table(title, lines):
    print(f"\n{title}\n\n| Key | Default | Meaning |\n|---|---|---|", *lines, sep="\n")


print(
    "# Settings\n\nGenerated from the schema by `make docs`. A key with no default is off or unset."
)
print(
    "\nFor completion and checks in an editor, begin a file with the path of "
    "[the JSON Schema](experiment.schema.json):\n"
    "`# yaml-language-server: $schema=docs/experiment.schema.json`."
)
table("## The experiment file", rows(Experiment))
table("## `data`", rows(DataSettings, prefix="data."))
print("\nUnder `config`, the headings are the sections that `init_from.carry` can name.")
sections = {name: keys_by_section(schema) for name, schema in BUILT_IN.items()}
print("\n## `config` for every algorithm")
for section, keys in list(sections["PPO"].items()):
    if all(own.get(section) == keys for own in sections.values()):
        table(f"### {section}", rows(BUILT_IN["PPO"], keys))
        sections = {
            name: {k: v for k, v in own.items() if k != section} for name, own in sections.items()
        }
shown = {}
for name, schema in BUILT_IN.items():
    print(f"\n## `config` for {name}")
    for section, keys in sections[name].items():
        lines = list(rows(schema, set(keys) - {"input_config"}))
        nearest = max(BUILT_IN, key=lambda other: len(shown.get(other, set()) & set(lines)))
        shared = [line for line in lines if line in shown.get(nearest, ())]
        title = f"### {section}"
        if 2 * len(shared) > len(lines):
            own_keys = dict.fromkeys(line.split("`")[1].partition(".")[0] for line in shared)
            title += f"\n\nAs for {nearest}: {', '.join(f'`{key}`' for key in own_keys)}."
            lines_left = [line for line in lines if line not in shared]
        else:
            lines_left = lines
        if lines_left:
            table(title + (" The rest differs." if lines_left != lines else ""), lines_left)
        else:
            print(f"\n{title}")
        shown.setdefault(name, set()).update(lines)
