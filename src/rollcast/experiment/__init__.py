"""Read an experiment file, check it, and train one of its trials."""
