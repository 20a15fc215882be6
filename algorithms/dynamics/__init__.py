"""A forward-dynamics model, trained alone or as a policy's curiosity."""

from rollcast import lazy

__getattr__ = lazy.exports(
    __name__, dict.fromkeys(["ForwardDynamics", "ForwardDynamicsConfig"], f"{__name__}.algorithm")
)
