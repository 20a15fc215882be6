"""The forward-dynamics model: what it reads, its network, and using a saved one."""
