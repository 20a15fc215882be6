"""Dict, Tuple and integer-Box actions in each format of dataset."""

import json

import msgpack
import msgpack_numpy
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space, unsquash_action

from mixed_actions import ACTIONS, Orders, action_spaces
from recordings import opened, save_csv, save_npz
from rollcast import InputError
from rollcast.data import writers
from rollcast.data.training_set import choose_spaces, training_sets
from rollcast.preprocessing.action_spaces import flatten_action
from rollcast.preprocessing.actions import ActionCoding
from rollcast.report.dataset_summary import describe
from rollcast.settings.sections import OfflineDataSettings

CUE = spaces.Box(-1, 1, (1,))
TAKEN = [Orders.best(-1), Orders.best(1)]
ENCODED = [[1, 0, 0, 0, 2], [3, 1, 1, 3, 2]]  # the price, and then indices from 0
REST = {"obs": np.zeros(2), "reward": np.ones(2), "done": np.array([0, 1])}
PARTS = {  # in another order than the space's
    "action.supplier": np.array([1, 2]),
    "action.order.1": np.array([[2, 4], [5, 4]]),
    "action.order.0": np.array([0, 1]),
    "action.price": np.array([1.0, 3.0]),
}
FLAT = np.array([[1.0, 1, 0, 2, 4], [3, 2, 1, 5, 4]])


def encoded(path, space=ACTIONS, **changes):
    dataset, options = opened(path), OfflineDataSettings.parse(changes)
    data = training_sets(dataset, options, choose_spaces(dataset, options, (CUE, space)))
    return data["default_policy"].read(0).actions.tolist()


def save_lines(path, records):
    path.write_text("\n".join(json.dumps(each, default=np.ndarray.tolist) for each in records))
    return path


def save_episode(path, actions, as_arrays=False):
    episode = SingleAgentEpisode()
    episode.add_env_reset(np.zeros(1))
    for action in actions:
        episode.add_env_step(np.zeros(1), action, 1.0)
    state = (episode.to_numpy() if as_arrays else episode).get_state()
    pq.write_table(pa.table({"item": [msgpack.packb(state, default=msgpack_numpy.encode)]}), path)
    return path


def as_steps(actions):
    return [{"obs": 0, "reward": 1, "t": t, "action": each} for t, each in enumerate(actions)]


FORMATS = {
    "csv": lambda path: save_csv(path, REST | PARTS),
    "npz": lambda path: save_npz(
        path.with_suffix(".npz"), REST | {k.replace(".", "/"): v for k, v in PARTS.items()}
    ),
    "json steps": lambda path: save_lines(path, as_steps(TAKEN)),
    "rllib batch": lambda path: save_lines(path, [REST | {"reward": [1, 1], "actions": FLAT}]),
    "rllib episode": lambda path: save_episode(path, TAKEN),
    "rllib episode of arrays": lambda path: save_episode(path, TAKEN, as_arrays=True),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(tmp_path, caplog, name):
    assert encoded(FORMATS[name](tmp_path / "data")) == ENCODED
    assert ("in the order price, supplier, order" in caplog.text) == (name == "rllib batch")


def test_a_tuple_in_numbered_columns_and_in_json(tmp_path):
    columns = {
        "action.0": PARTS["action.order.0"],
        "action.1.0": FLAT[:, 3],
        "action.1.1": FLAT[:, 4],
    }
    lines = save_lines(tmp_path / "a.json", as_steps([[0, [2, 4]], [1, [5, 4]]]))
    for path in (save_csv(tmp_path / "a.csv", REST | columns), lines):
        assert encoded(path, ACTIONS["order"]) == [[0, 0, 2], [1, 3, 2]]


def test_normalised_actions_mean_what_they_do_to_rllib(tmp_path):
    stored = {"price": np.float32([0.5]), "supplier": 2, "order": (np.int8([1]), np.int32([3, 2]))}
    for_env = unsquash_action(stored, get_base_struct_from_space(ACTIONS))
    np.testing.assert_equal(for_env, TAKEN[1])
    path = save_episode(tmp_path / "data", [stored])
    assert encoded(path, actions_in_input_normalized=True) == ENCODED[1:]


@settings(max_examples=15, deadline=None, database=None)
@given(action_spaces)
def test_what_is_recorded_in_any_space_is_read_back(tmp_path_factory, space):
    taken, coding = [space.sample() for _ in range(3)], ActionCoding(space, normalize=False)
    stacked = concatenate(space, taken, create_empty_array(space, 3))
    episode = writers.Recording(np.zeros((4, 1), np.float32), stacked, np.ones(3), True)
    expected = coding.encode(np.array([flatten_action(space, action) for action in taken]))
    for name in ("data.parquet", "minari"):
        path = tmp_path_factory.mktemp("recorded") / name
        writers.write(path, [episode], CUE, space, "a test")
        np.testing.assert_allclose(np.reshape(encoded(path, space), (3, -1)), expected, atol=1e-6)


def test_with_no_env_each_part_is_inferred(tmp_path, caplog):
    columns = {"action.supplier": np.array([1, 2]), "action.price": np.array([1.5, 3])}
    path = save_csv(tmp_path / "a.csv", REST | columns)
    expected = spaces.Dict(supplier=spaces.Discrete(3), price=spaces.Box(1.5, 3, (1,)))
    assert choose_spaces(opened(path), OfflineDataSettings(), None)["default_policy"][1] == expected
    assert "actions in `supplier` are whole numbers from 1 to 2" in caplog.text
    assert list(dict(describe(str(path), {})["action_space"]["spaces"])) == ["supplier", "price"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action.supplier": np.array([1, 4])}, r"row 3: the action.supplier holds 4, which does"),
        ({"action.price": np.array([5, 1])}, r"row 2: the action.price holds 5, outside of Box"),
        ({"action.order.1": np.array([[2, 2], [2, 6]])}, r"row 3: the action.order.1 holds 6"),
        ({"action.order.1": np.array([[2, 2.5], [2, 2]])}, "action.order.1 is no whole number"),
        ({"action.colour": np.array([0, 0])}, r"colour \(\) does not fit the action space"),
        ({"action.order.1": np.array([2, 2])}, "does not fit the action space"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        encoded(save_csv(tmp_path / "a.csv", REST | PARTS | changes))


def test_an_integer_box_can_be_clipped(tmp_path):
    columns = REST | PARTS | {"action.order.1": np.array([[0, 4], [9, 4]])}
    assert encoded(save_csv(tmp_path / "a.csv", columns), clip_actions=True) == ENCODED
