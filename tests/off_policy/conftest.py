import pytest

from replaying import tiny


@pytest.fixture
def small(request):
    """Build a tiny SAC, DQN, IQL or BC with changed settings. All stop after the test."""

    def small(name, **changes):
        if changes.get("num_env_runners") or changes.get("num_learners"):
            request.getfixturevalue("cluster")
        algorithm = tiny(name, **changes)
        request.addfinalizer(algorithm.stop)
        return algorithm

    return small
