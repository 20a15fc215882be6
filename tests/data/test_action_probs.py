import json

import numpy as np
import pytest
from gymnasium import spaces

from recordings import opened, pick, save_csv, save_npz, save_parquet, table
from rollcast import InputError
from rollcast.data.training_set import TrainingSet
from rollcast.settings.sections import OfflineDataSettings

COLUMNS = table()
PROBS = np.arange(1, 9) / 16
TWO = spaces.Discrete(2)


def save_json(path, columns):
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    path.write_text("".join(json.dumps(dict(zip(columns, r, strict=True))) + "\n" for r in rows))
    return path


def probs_in(path, episodes=(0, 1, 2), actions=TWO, config=(), **options):
    own = opened(path, **options).policies["default_policy"]
    pair = (spaces.Box(-np.inf, np.inf, (2,)), actions)
    data = TrainingSet(own, OfflineDataSettings.parse(dict(config)), pair, print, True)
    return data.action_probs(np.array(episodes))


@pytest.mark.parametrize("save", [save_csv, save_parquet, save_npz, save_json])
@pytest.mark.parametrize("name", ["action_prob", "Propensity", "pscore", "action_logp"])
def test_they_stay_with_their_rows_and_change_no_checksum(tmp_path, save, name):
    values, order = np.log(PROBS) if "logp" in name else PROBS, [2, 3, 7, 0, 5, 1, 4, 6]
    path = save(tmp_path / "a.npz", pick(COLUMNS | {name: values}, order))
    assert probs_in(path, (2, 0)) == pytest.approx([*PROBS[4:], *PROBS[:3]])
    plain = save_csv(tmp_path / "b.csv", COLUMNS)
    assert opened(path).sha256_with_endings == opened(plain).sha256_with_endings
    assert probs_in(plain) is probs_in(path, columns={"action_prob": False}) is None


def test_blanks_and_files_without_them_are_unknown(tmp_path):
    save_csv(tmp_path / "1.csv", pick(COLUMNS, slice(3)))
    cells = np.array(["0.5", "", "2"])
    save_csv(tmp_path / "2.csv", pick(COLUMNS, slice(3, 6)) | {"action_prob": cells})
    save_csv(tmp_path / "3.csv", pick(COLUMNS, slice(6, None)))
    np.testing.assert_equal(probs_in(tmp_path), [np.nan] * 3 + [0.5] + [np.nan] * 4)


@pytest.mark.parametrize("nonsense", [-PROBS, np.array(["high"] * 8), np.ones((8, 2))])
def test_nonsense_is_refused_only_if_it_was_asked_for(tmp_path, caplog, nonsense):
    following = {"next_obs": np.roll(COLUMNS["obs"], -1, 0)}
    path = save_parquet(tmp_path / "a", COLUMNS | following | {"propensity": nonsense})
    assert probs_in(path) is None
    assert "probabilities are not read" in caplog.text
    assert opened(path).policies["default_policy"].summary.has_final_observation.all()
    with pytest.raises(InputError, match="row 1: `propensity`"):
        opened(path, columns={"action_prob": "propensity"})


def test_a_density_is_in_the_envs_units(tmp_path):
    actions = np.array([[0, 0], [1, 0], [-1, 1], [1.5, 0]] * 2)
    path = save_npz(tmp_path / "a.npz", COLUMNS | {"action": actions, "action_prob": np.ones(8)})
    box = spaces.Box(np.float32([-2, 0]), np.float32([2, 10]))
    config = {"actions_in_input_normalized": True, "clip_actions": True}
    np.testing.assert_equal(probs_in(path, [2], box, config), [1 / 10, 1 / 5, 1, np.nan])


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_keeps_them_in_its_infos(tmp_path, data_format):
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    box = spaces.Box(-np.inf, np.inf, (2,))
    storage = MinariStorage.new(tmp_path / "data", box, TWO, data_format=data_format)
    ends = {"terminations": [False, True], "truncations": [False, False]}
    infos = {"action_prob": np.array([np.nan, 0.25, 0.5])}
    steps = {"observations": np.ones((3, 2), np.float32), "actions": [0, 1], "rewards": [1.0, 2.0]}
    storage.update_episodes([EpisodeBuffer(id=0, infos=infos, **steps, **ends)])
    assert probs_in(tmp_path, [0]).tolist() == [0.25, 0.5]


def test_rays_episode_records_keep_their_logarithms(tmp_path):
    import msgpack
    import msgpack_numpy
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    pieces = [SingleAgentEpisode()]
    pieces[0].add_env_reset(np.zeros(2))
    for prob in (0.25, 0.5):
        outputs = {"action_logp": np.log(prob)}
        pieces[-1].add_env_step(np.zeros(2), 0, 1.0, extra_model_outputs=outputs)
        pieces.append(pieces[-1].cut(len_lookback_buffer=1))
    records = [msgpack.packb(p.get_state(), default=msgpack_numpy.encode) for p in pieces[:2]]
    path = save_parquet(tmp_path / "a", {"item": np.array(records, object)})
    assert probs_in(path, [0]) == pytest.approx([0.25, 0.5])
