"""The typed schema of every setting, and the YAML files that hold them."""
