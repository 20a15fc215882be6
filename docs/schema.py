"""Print docs/experiment.schema.json, for editors. `make docs` writes it."""

import json

from rollcast import registry
from rollcast.settings import search, study
from rollcast.settings.data import DataSettings
from rollcast.settings.experiment import Experiment

BUILT_IN = {each.name: each.settings_class for each in registry.descriptions()}

TEXT = {"type": "string"}
GROUPED_DIGITS = {"type": "string", "pattern": r"^-?\d+(_\d+)+$"}  # to an editor, 10_000 is text
SPACE = {
    "type": "object",
    "properties": {kind: {"type": "array"} for kind in search.KINDS},
    "additionalProperties": False,
    "minProperties": 1,
    "maxProperties": 1,
}
SHORT_FORMS = {"Wrapper": TEXT, "InitFrom": TEXT, "FrozenEncoder": TEXT, "TunePart": TEXT}
NOT_SEARCHED = (
    "Experiment",
    "Stop",
    "Checkpoints",
    "Sweep",
    "Confirm",
    "GivenNames",
    "Wandb",
    "InitFrom",
    "TunePart",
)
OTHER_SPELLINGS = (
    "ColumnMap",
    "Buffer",
    "QModelSettings",
    "EvaluationEnv",
)  # groups that take RLlib's keys too
BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


def reference(name):
    return {"$ref": f"#/$defs/{name}"}


def tidy(node):
    if isinstance(node, list):
        return [tidy(item) for item in node]
    if not isinstance(node, dict):
        return node
    own = {BOUNDS.get(key, key): tidy(value) for key, value in node.items() if key != "title"}
    if own.get("type") in ("integer", "number"):
        about = {key: own.pop(key) for key in ("description", "default") if key in own}
        return about | {"anyOf": [own, reference("GroupedDigits")]}
    return own


def searchable(field):
    about = {key: field.pop(key) for key in ("description", "default") if key in field}
    return about | {"anyOf": [field, reference("SearchSpace")]} if field else about


def definitions():
    found = {}
    for schema in (Experiment, DataSettings, *BUILT_IN.values()):
        own = tidy(schema.model_json_schema())
        found |= own.pop("$defs", {}) | {schema.__name__: own}
    found["DataSettings"]["properties"]["paths"] |= {"type": ["array", "string"]}
    found["DataSettings"]["properties"]["categories"] |= {"type": ["object", "array", "string"]}
    for schema in BUILT_IN.values():
        found[schema.__name__]["properties"]["callbacks"] |= {"type": ["array", "string"]}
    found["Curriculum"]["properties"]["threshold"] |= {"type": ["array", "number"]}
    for name, group in found.items():
        group["additionalProperties"] = name in OTHER_SPELLINGS
        if name not in NOT_SEARCHED:
            group["properties"] = {k: searchable(v) for k, v in group["properties"].items()}
    for schema in BUILT_IN.values():
        passed_on = [key for key in schema.known_keys() if key not in schema.names()]
        others = dict.fromkeys((*schema.aliases, *schema.fixed, *passed_on), True)
        found[schema.__name__]["properties"] |= others
    found |= {name: {"anyOf": [found[name], short]} for name, short in SHORT_FORMS.items()}
    return found | {"SearchSpace": SPACE, "GroupedDigits": GROUPED_DIGITS}


def config_of(run, schema):
    named = {"properties": {"run": {"const": run}}, "required": [] if run == "PPO" else ["run"]}
    return {"if": named, "then": {"properties": {"config": reference(schema.__name__)}}}


known = definitions()
top = known.pop("Experiment")
top["properties"]["env"] = searchable(top["properties"]["env"])
forms = [TEXT, {"type": "array"}, reference("DataSettings"), reference("SearchSpace")]
top["properties"]["data"]["anyOf"] = forms
# A study's entries may bring `stop`, and algorithms that have other settings than `run`.
top["if"] = {"anyOf": [{"required": [key]} for key in study.KEYS]}
top["else"] = {
    "required": top.pop("required"),
    "allOf": [config_of(run, schema) for run, schema in BUILT_IN.items()],
}
known["Overrides"] = {
    "type": ["object", "null"],
    "propertyNames": {"pattern": rf"^({'|'.join(top['properties'])})(\.|$)"},
    "properties": {key: {"$ref": f"#/properties/{key}"} for key in top["properties"]},
}
for key in study.KEYS:
    named = {"type": "object", "additionalProperties": reference("Overrides")}
    top["properties"][key]["anyOf"] = [named, {"type": "array", "items": TEXT}, {"type": "null"}]
header = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "Rollcast experiment"}
lines = (f"{json.dumps(name)}: {json.dumps(group)}" for name, group in known.items())
print(json.dumps(header | top)[:-1] + ', "$defs": {', ",\n".join(lines), "}}", sep="\n")
