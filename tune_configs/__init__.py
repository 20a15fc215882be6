"""The presets, as YAML files. The first line of each is its summary."""
