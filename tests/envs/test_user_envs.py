"""Observation and action formats of user-defined environments."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from batches import compute_slot_history, get_images, make_learner_and_batch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from support import make_small_config, train_serially

from vsmm.agent.encoders.values import convert_to_space_values
from vsmm.agent.policy import Policy
from vsmm.analysis.evaluation import evaluate
from vsmm.common.data.gym_spaces import describe_spaces, make_observation_space
from vsmm.common.data.observations import ObservationConverter
from vsmm.common.errors import InputError
from vsmm.envs.probe import probe_task
from vsmm.launch.configure import resolve_config
from vsmm.rollout.driver import Driver, Observer

IMAGE = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
QUANTISED = {"task": {"quantise": True}}


def make_box(shape, low=0, high=255, dtype=np.uint8):
    return spaces.Box(low, high, shape, dtype)


def convert_observation(space, observation, **settings):
    return ObservationConverter(describe_spaces(space, spaces.Discrete(2), **settings))(observation)


@pytest.fixture
def make_task_config(request):
    """Return a function that registers an environment showing `frame(time)` for `length` steps and returns a config."""

    def register(space, frame, actions=None, reward=0.0, info=None, length=3, **settings):
        class Scripted(gym.Env):
            observation_space, action_space = space, actions or spaces.Discrete(2)

            def reset(self, *, seed=None, options=None):
                self.time = 0
                return frame(0), {}

            def step(self, action):
                assert self.action_space.contains(action)
                self.time += 1
                return frame(self.time), reward, self.time == length, False, info() if info else {}

        gym.register("Scripted-v0", Scripted)
        request.addfinalizer(lambda: gym.registry.pop("Scripted-v0", None))
        return make_small_config(task={"name": "Scripted-v0"} | settings.pop("task", {}), **settings)

    return register


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (make_box((5, 7, 3)), IMAGE),
        (make_box((5, 7, 3)), np.asfortranarray(IMAGE)),
        (make_box((5, 7, 3)), IMAGE.tolist()),
        (make_box((3, 5, 7)), IMAGE.transpose(2, 0, 1)),
        (make_box((5, 7, 3), dtype=np.int64), IMAGE.astype(np.int64)),
        (make_box((5, 7, 3), dtype=np.float32), IMAGE.astype(np.float32)),
        (make_box((5, 7, 3), 0, 1, np.float32), IMAGE / 255),
        (make_box((3, 5, 7), -1, 1, np.float64), IMAGE.transpose(2, 0, 1) / 127.5 - 1),
        (make_box((5, 7, 3), 0, 65535, np.uint16), IMAGE.astype(np.uint16) * 257),
        (spaces.Dict(pixels=make_box((5, 7, 3)), speed=make_box((2,))), {"pixels": IMAGE, "speed": np.zeros(2)}),
    ],
)
def test_every_image_format_is_quantised_to_the_same_frame(space, observation):
    (frame,) = convert_observation(space, observation, quantise=True)
    assert frame.flags.c_contiguous and frame.dtype == np.uint8
    np.testing.assert_array_equal(frame, IMAGE)


def test_greyscale_images_masks_and_explicit_settings():
    grey = IMAGE[..., 0]
    for shape, observation in (((5, 7), grey), ((5, 7, 1), grey[..., None]), ((1, 5, 7), grey[None])):
        np.testing.assert_array_equal(
            convert_observation(make_box(shape), observation, quantise=True)[0], grey[..., None]
        )
    assert set(convert_observation(make_box((5, 7), high=1), grey % 2, quantise=True)[0].ravel()) == {0, 255}
    assert convert_observation(make_box((3, 8, 3)), np.zeros((3, 8, 3)), channels="first")[0].shape == (8, 3, 3)
    (selected_frame,) = convert_observation(
        spaces.Dict(a=make_box((4, 4)), b=make_box((9, 9))), {"b": np.ones((9, 9))}, frame_key="b"
    )
    assert selected_frame.shape == (9, 9, 1)


@pytest.mark.parametrize(
    ("space", "shapes"),
    [
        (make_box((4, 84, 84)), [(84, 84, 4)]),
        (make_box((12, 9, 4)), [(12, 9, 4)]),
        (make_box((4, 12, 13, 3)), [(12, 13, 12)]),
        (make_box((2, 3, 12, 13)), [(12, 13, 6)]),
        (make_box((40, 40), 0, 65535, np.uint16), [(40, 40, 1)]),
        (make_box((40, 40, 2), -np.inf, np.inf, np.float32), [(40, 40, 2)]),
        (make_box((7, 7, 3)), [(147,)]),
        (spaces.Box(0, np.arange(1, 1601, dtype=np.float32).reshape(40, 40)), [(1600,)]),
        (spaces.Discrete(5, start=-2), [(1,)]),
        (spaces.Discrete(2**40), [(1,)]),
        (
            spaces.Tuple([spaces.MultiBinary([2, 3]), spaces.MultiDiscrete([[2, 9], [4, 5]], start=[[1, 0], [0, 3]])]),
            [(10,)],
        ),
        (
            spaces.Dict(
                b=spaces.Dict(left=make_box((9, 9)), x=make_box((), 0, 1e18, np.float64)),
                a=spaces.Tuple([make_box((3, 8, 8))]),
            ),
            [(8, 8, 3), (9, 9, 1), (1,)],
        ),
    ],
    ids=str,
)
def test_any_observation_reaches_a_users_encoder_exactly_as_it_was_given(space, shapes):
    described_spaces = describe_spaces(space, spaces.Discrete(2))
    space.seed(0)
    frame = ObservationConverter(described_spaces)(observation := space.sample())
    assert sorted(component.shape for component in frame) == sorted(shapes)
    values = convert_to_space_values(described_spaces, [torch.from_numpy(component)[None] for component in frame])
    restored = torch.utils._pytree.tree_map(lambda value: value[0].numpy(), values)
    assert make_observation_space(described_spaces).contains(restored)
    assert data_equivalence(restored, torch.utils._pytree.tree_map(np.asarray, observation), exact=True)


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (8, 90, 3), (37, 53, 1), (3, 100, 61), (5, 9, 11, 2)])
@pytest.mark.parametrize("source", ["phash", "autoencoder"])
def test_any_size_trains_and_its_last_pixel_is_seen(make_task_config, tmp_path, shape, source):
    def frame(time):
        image = np.zeros(shape, np.uint8)
        image.flat[-1] = 80 * time
        return image

    config = make_task_config(
        make_box(shape), frame, agent={"method": "guided"}, novelty={"source": source}, run={"steps": 512}
    )
    assert train_serially(tmp_path / "run", config).summary["mean_length"] == 3
    ppo, batch, digests = make_learner_and_batch(config)
    assert (
        len(
            np.unique(
                ppo.compute_pre_update_outputs(batch, digests).values[compute_slot_history(batch)[..., 0] < 0].round(5)
            )
        )
        == 3
    )


def test_a_reused_buffer_does_not_change_stored_frames(make_task_config):
    buffer = np.zeros((4, 4), np.uint8)

    def frame(time):
        buffer[:] = time
        return buffer

    _, batch, _ = make_learner_and_batch(make_task_config(make_box((4, 4)), frame, agent={"method": "stack"}))
    frame_times, slot_frame_indices = get_images(batch)[:, 0], compute_slot_history(batch)[..., 0]
    assert sorted(frame_times) == [0, 1, 2]
    assert (frame_times[slot_frame_indices] + 1 == frame_times[batch.observations])[slot_frame_indices >= 0].all()


@pytest.mark.parametrize(
    ("actions", "expected_counts"),
    [
        (spaces.Discrete(3, start=1), (3,)),
        (spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[-1, 5], [0, 1]]), (2, 3, 4, 2)),
        (spaces.MultiBinary([1, 3]), (2, 2, 2)),
        (spaces.Box(0, 1, (), np.float32), (512,)),
        (spaces.Box(np.array([-np.inf, 2, -5]), np.array([np.inf, np.inf, -5]), dtype=np.float64), (512,) * 3),
        (spaces.Tuple([spaces.Box(-3, 3, (1,), np.int32), spaces.Discrete(2)]), (2, 512)),
    ],
)
def test_actions_lie_in_their_space_and_cover_it(make_task_config, actions, expected_counts):
    _, batch, _ = make_learner_and_batch(make_task_config(make_box((5, 7, 3)), lambda time: IMAGE, actions))
    assert tuple(len(np.unique(component)) for component in batch.actions.T) == expected_counts


@pytest.mark.parametrize(
    ("space", "frame", "options", "message"),
    [
        (make_box((5, 7, 3)), IMAGE, {"actions": spaces.Text(3)}, "cannot write"),
        (make_box((5, 7, 3)), IMAGE, {"info": lambda: {"action_mask": [1, 1, 0]}}, "must have 2 entries"),
        (make_box((5, 7, 3)), IMAGE, {"info": lambda: {"action_mask": np.zeros(2)}}, "allows no action"),
        (make_box((5, 7, 3)), IMAGE, {"reward": float("nan")}, "the reward nan"),
        (make_box((5, 7, 3)), IMAGE, {"reward": None}, "the reward None"),
        (make_box((5, 7, 3)), IMAGE, {"reward": [1, 2]}, "one number"),
        (make_box((7, 5, 3)), IMAGE, {}, r"shape \(5, 7, 3\), but its observation space says \(7, 5, 3\)"),
        (make_box((5, 7, 3), 0, 1, np.float32), IMAGE, QUANTISED, "but its observation space says 0 to 1"),
        (make_box((5, 7, 3)), IMAGE / 255, QUANTISED, "would be black"),
        (make_box((9, 9)), np.full((9, 9), 0.5), {}, "says whole numbers from 0 to 255"),
        (make_box((5, 7, 3), 0, 1, np.float32), IMAGE * np.nan, {}, "the value nan"),
        (make_box((40, 40), 0, np.inf, np.float32), np.full((40, 40), np.inf), {}, "the value inf.*a finite number"),
        (make_box((5, 7, 3), -np.inf, np.inf, np.float32), IMAGE, QUANTISED, "real range"),
        (make_box((4,)), IMAGE, QUANTISED, "not an image"),
        (spaces.Dict(a=make_box((4, 4)), b=make_box((6, 6))), {}, QUANTISED, "task.frame_key"),
        (
            spaces.Dict(a=make_box((1,)), b=spaces.Discrete(3)),
            {"a": [1], "b": 3},
            {},
            "the value 3 for 'b'.*says 0 to 2",
        ),
        (spaces.Dict(a=make_box((1,)), b=spaces.Discrete(3)), {"a": [1]}, {}, "without a value for 'b'"),
        (spaces.Discrete(3), None, {}, "returned None"),
        (spaces.Text(3), "abcd", {}, "the limit is 3"),
        (spaces.Sequence(spaces.Discrete(3)), (), {}, "no fixed size"),
        (make_box((128, 128, 300)), np.zeros((128, 128, 300), np.uint8), {}, "limit is 2 GiB"),
    ],
)
def test_ambiguous_or_unsupported_input_is_reported(make_task_config, space, frame, options, message):
    with pytest.raises(InputError, match=message):
        resolve_config(make_task_config(space, lambda time: frame, **options))


@pytest.mark.parametrize(
    ("infos", "expected_rate"),
    [([{}], None), ([{"is_success": np.True_}], 1), ([{"success": 0.0}], 0), ([{"is_success": True}, {}], 0.5)],
)
def test_success_comes_from_the_last_steps_info(make_task_config, tmp_path, infos, expected_rate):
    calls = iter(range(10**9))
    config = make_task_config(
        make_box((5, 7, 3)),
        lambda time: IMAGE,
        info=lambda: infos[next(calls) % len(infos)],
        length=1,
        run={"steps": 512},
    )
    assert train_serially(tmp_path / "run", config).summary["success_rate"] == expected_rate
    assert evaluate(tmp_path / "run", episodes=10)["success_rate"] == expected_rate


def test_evaluation_truncates_an_episode_that_never_ends(make_task_config, tmp_path):
    config = make_task_config(
        make_box((5, 7, 3)), lambda time: IMAGE, length=-1, run={"steps": 512}, eval={"max_length": 50}
    )
    assert train_serially(tmp_path / "run", config).summary["mean_return"] is None
    assert evaluate(tmp_path / "run", episodes=3)["mean_length"] == 50


def test_memory_metrics_match_known_values(make_task_config):
    config = make_task_config(
        make_box((4, 4)), lambda time: np.full((4, 4), time, np.uint8), length=7, agent={"capacity": 3}
    )
    driver, pushes = Driver(Policy(config, probe_task(config).spaces), config, None), iter((1, 0, 0, 0, 1, 0, 1))

    class ScriptedPushObserver(Observer):
        def on_decision(self, driver, decision):
            decision.writes[0] = next(pushes)

    driver.add_envs([0], "The task")
    means = [driver.step(np.array([0]), ScriptedPushObserver()) for _ in range(7)][-1].episodes.compute_means()
    # Step 0 sees an empty memory, steps 1 to 4 see [0], and steps 5 and 6 see [4, 0]. The last push is never seen.
    assert (means["pushes_per_episode"], means["unchanged_length"]) == (3, pytest.approx(7 / 3))
    assert (means["slot_occupancy"], means["slot_age"]) == (pytest.approx(2 / 3), {"0": 2, "1": 6, "2": None})
