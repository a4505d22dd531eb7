"""The indexed learner against a naive one, which encodes every frame of every slot and loops over the steps."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
import torch
from batches import (
    compute_slot_history,
    compute_targets,
    decode_episode_and_step,
    get_images,
    make_learner_and_batch,
    make_loss_weights,
)
from gymnasium.spaces import Box
from recall_reference import apply_heads, compute_outputs_and_loss, embed_deltas
from support import make_small_config
from torch.distributions import Bernoulli, Categorical, Normal
from torch.nn import functional

from vsmm.agent.encoders import windows
from vsmm.agent.encoders.pictures import PooledEncoder
from vsmm.agent.memories.queue import compute_slot_frame_indices
from vsmm.common.compute.tensors import get_module_arrays
from vsmm.common.data import segment
from vsmm.common.data.frames import EMPTY, Frames
from vsmm.common.errors import RunError
from vsmm.learner.frame_clusters import cluster_recurring_frames

COCKPIT = {"name": "Cockpit-v0"}
PREVIOUS_INPUTS = {"previous_action": True, "previous_reward": True}
CLOCK = {"name": "Clock-v0"}
LONG_EPISODES, RECALL = {"options": {"length": 14}}, {"method": "recall", "encoder": "plain"}
CASES = {
    "recall": (CLOCK | LONG_EPISODES, {"method": "recall", "capacity": 16}),
    "recall with full slots": (CLOCK | LONG_EPISODES, RECALL | {"capacity": 3}),
    "recall with one slot, on every kind": (COCKPIT | LONG_EPISODES, RECALL | {"capacity": 1}),
    "recall on frames that repeat": ({"name": "distractor", "options": {"length": 10}}, RECALL | {"capacity": 3}),
    "one slot": ({"name": "memory"}, {}),
    "many slots, few frames": ({"name": "distractor"}, {"capacity": 5}),
    "frames that never repeat": ({"name": "noisy"}, {"capacity": 3}),
    "no products": ({"name": "distractor"}, {"capacity": 4, "products": False}),
    "small frames, two-part actions": (CLOCK, {"capacity": 2}),
    "readers and a clock": (CLOCK, {"capacity": 3, "readers": 2, "clock": 2}),
    "readers without products": (CLOCK, {"capacity": 3, "readers": 3, "products": False}),
    "pooled": ({"name": "mortar"}, {"capacity": 3, "encoder": "pooled", "readers": 2, "clock": 12}),
    "pooled, frames that never repeat": ({"name": "noisy"}, {"encoder": "pooled"}),
    "palette": ({"name": "memory"}, {"encoder": "palette"}),
    "the fixed rule": (CLOCK, {"method": "rarer", "capacity": 2}),
    "stack": (CLOCK, {"method": "stack", "capacity": 2}),
    "memoryless": (CLOCK, {"method": "memoryless"}),
    "lstm": (CLOCK, {"method": "lstm"}),
    "gru": (CLOCK, {"method": "gru"}),
    "transformer": (CLOCK, {"method": "transformer", "options": {"span": 3}}),
    "slots of every kind of observation and action": (COCKPIT, {"capacity": 2, "clock": 3} | PREVIOUS_INPUTS),
    "lstm on every kind": (COCKPIT, {"method": "lstm", "encoder": "plain", "previous_action": False}),
}


def make_config(task, agent, envs=4, steps=9, **sections):
    if agent.get("capacity", 0) > 3:
        envs, steps = 8, 16  # enough rows for the slots' effects to be computed per distinct frame
    return make_small_config(task=task, agent=agent, batch={"segments": 1, "envs": envs, "steps": steps}, **sections)


def make_naive_embedder(policy, config, frames, minibatch=()):
    """Return a function from frame index to embedding. The pooled encoder has no gradient for a minibatch's mean."""

    def get_components(index):
        return list(map(torch.tensor, frames[[index]]))

    def embed(index):
        if index == EMPTY:
            return torch.zeros(config.agent.embedding)
        if config.agent.encoder == "plain":
            return policy.encoder(get_components(index))[0]
        return encoder.norm(encoder.encode_unnormalised(*get_components(index))[0] - centre)

    if config.agent.encoder != "plain":
        (encoder,) = policy.encoder.parts
        centre = encoder.mean
        if minibatch:
            minibatch_mean = sum(encoder.encode_unnormalised(*get_components(index))[0] for index in minibatch) / len(
                minibatch
            )
            centre = centre + minibatch_mean - minibatch_mean.detach()
    return embed


def embed_previous(policy, config, previous):
    """Return the embedding of the previous action and reward, which is added to the frame's."""
    if previous is None:
        return 0
    *action, reward = map(float, previous)
    discrete_sizes, inputs = policy.spaces.discrete_action_sizes, []
    if config.agent.previous_action:
        inputs += [float(action[part] == value) for part, count in enumerate(discrete_sizes) for value in range(count)]
        inputs += [min(1, max(-1, value)) for value in action[len(discrete_sizes) :]]
    if config.agent.previous_reward:
        inputs.append(np.sign(reward) * np.log1p(abs(reward) / float(policy.heads.values.statistics[2])))
    return policy.previous.linear(torch.tensor(inputs, dtype=torch.float32)) if inputs else 0


def run_naive_step(policy, config, embed, frame, memory, clock, state, previous=None, episode_step=0, deltas=0):
    """Run one step of one environment. Return the heads' outputs and the next recurrent state."""
    core, layers, slots = policy.core, policy.core.layers, [embed(index) for index in memory]
    embedding = embed(frame) + deltas + embed_previous(policy, config, previous)
    if config.agent.method in ("lstm", "gru", "transformer"):
        if config.agent.method == "lstm":
            i, f, g, o = (core.input_weight @ embedding + core.state_weight @ state["hidden"][0] + core.bias).chunk(4)
            cell = f.sigmoid() * state["cell"] + i.sigmoid() * g.tanh()
            state = {"hidden": (first := o.sigmoid() * cell.tanh()), "cell": cell}
        else:
            first, state = core.memory.step(embedding[None], state)
        features = layers.second(torch.cat([first[0], embedding, embedding * layers.recall(first[0])])).relu()
        return apply_heads(policy, embedding, features, episode_step), state
    if config.agent.readers:
        attention_weights = (10 * layers.attention).softmax(1)
        readings = [
            sum(weight * slot for weight, slot in zip(reader, slots, strict=True)) for reader in attention_weights
        ]
        inputs = [embedding, *readings, *(embedding * reading for reading in readings if layers.products)]
    else:
        gated = [g * embedding * slot for g, slot in zip(layers.gates, slots, strict=True)] if layers.products else []
        inputs = [embedding, *([sum(gated)] if gated else []), *slots]
    time_embedding = layers.time_embedding[min(clock, config.agent.clock)] if config.agent.clock else 0
    return policy.heads.layer(layers.second((layers.first(torch.cat(inputs)) + time_embedding).relu()).relu()), state


def compute_naive_outputs(policy, config, batch, envs, embed):
    """Return each step's outputs and the value of its next state."""
    outputs, next_values, memories = [], [], compute_slot_history(batch)
    for n in envs:
        state = {name.removeprefix("memory."): torch.tensor(array[[n]]) for name, array in batch.state.items()}
        clock, previous = batch.state["ages"][n, 0] if config.slots else 0, state.pop("previous", [None])[0]
        episode_step = int(state.pop("episode_step", 0))
        for t, (frame, memory) in enumerate(zip(batch.observations[n], memories[n], strict=True)):
            deltas = embed_deltas(policy, batch, n, t)
            output, state = run_naive_step(
                policy, config, embed, frame, memory, clock, state, previous, episode_step, deltas
            )
            outputs.append(output)
            episode_step = episode_step + 1
            next_memory, clock = ([frame, *memory][: len(memory)], 1) if batch.writes[n, t] else (memory, clock + 1)
            previous = [*batch.actions[n, t], batch.rewards[n, t]]
            with torch.no_grad():
                next_result = run_naive_step(
                    policy,
                    config,
                    embed,
                    batch.next_observations[n, t],
                    next_memory,
                    clock,
                    state,
                    previous,
                    episode_step,
                    embed_deltas(policy, batch, n, t + 1, batch.next_observations[n, t]),
                )
                next_values.append(next_result[0][-1])
            if batch.done[n, t]:
                state, clock, previous = {name: torch.zeros_like(value) for name, value in state.items()}, 0, None
                episode_step = 0
    return torch.stack(outputs), torch.stack(next_values)


def compute_naive_inverse_loss(policy, batch, envs, embed):
    losses, discrete_sizes = [], policy.spaces.discrete_action_sizes
    for n, t in itertools.product(envs, range(batch.done.shape[1] - 1)):
        before, after = batch.observations[n, t : t + 2]
        if before != after and not batch.done[n, t]:
            prediction, action = (
                policy.losses.inverse.layers(torch.cat([embed(before), embed(after)])),
                torch.tensor(batch.actions[n, t]),
            )
            *parts, means = prediction.split([*discrete_sizes, policy.spaces.continuous_action_size])
            losses.append((means - action[len(discrete_sizes) :].clamp(-1, 1)).square().sum())
            losses[-1] = losses[-1] - sum(part.log_softmax(0)[int(a)] for part, a in zip(parts, action, strict=False))
    return sum(losses) / len(losses)


def compute_naive_loss(policy, config, batch, targets, envs, hint_weight):
    steps, discrete_sizes, ppo = batch.rewards.shape[1], policy.spaces.discrete_action_sizes, config.ppo
    rows = [n * steps + t for n in envs for t in range(steps)]
    actions, pushed, start_log_probs, advantages, returns, hints, _ = (
        torch.tensor(column).flatten(0, 1)[rows] for column in (batch.actions, batch.writes, *targets)
    )
    frame_indices = sorted(
        {*batch.observations[envs].ravel(), *batch.state["slot_frame_indices"][envs].ravel()} - {EMPTY}
    )
    embed, memory_loss = make_naive_embedder(policy, config, batch.frames, frame_indices), 0
    if config.agent.method == "recall":
        outputs, memory_loss = compute_outputs_and_loss(policy, batch, envs, cache(embed), targets.core_targets)
        outputs, joint_logits = outputs.tensor_split([-math.prod(discrete_sizes)], dim=1)
    else:
        outputs, _ = compute_naive_outputs(policy, config, batch, envs, embed)
    masked_logits = outputs[:, : sum(discrete_sizes)].masked_fill(
        ~torch.tensor(batch.masks[envs]).flatten(0, 1), -torch.inf
    )
    distributions = [Categorical(logits=logits) for logits in masked_logits.split(discrete_sizes, dim=1)]
    choices = actions.T
    if config.agent.method == "recall":
        combinations = torch.tensor(list(itertools.product(*map(range, discrete_sizes))))
        logits = sum(part.logits[:, values] for part, values in zip(distributions, combinations.T, strict=True))
        distributions = [Categorical(logits=logits + joint_logits)]
        choices = [torch.tensor(np.ravel_multi_index(choices[: len(discrete_sizes)].long().numpy(), discrete_sizes))]
    log_probs = sum(distribution.log_prob(action) for distribution, action in zip(distributions, choices, strict=False))
    mean, deviation, _ = policy.heads.values.statistics
    loss = memory_loss + ppo.value_weight * (outputs[:, -1] - (returns - mean) / deviation) ** 2
    loss = loss - ppo.action_entropy * sum(p.entropy() for p in distributions)
    if continuous_size := policy.spaces.continuous_action_size:
        normal = Normal(outputs[:, sum(discrete_sizes) :][:, :continuous_size], policy.heads.log_deviations.T.exp())
        log_probs = log_probs + normal.log_prob(actions[:, len(discrete_sizes) :]).sum(1)
        loss = loss - ppo.continuous_entropy * normal.entropy().sum(1)
        loss = loss + 0.1 * ((normal.mean - normal.mean.clamp(-1.5, 1.5)) ** 2).mean(1)
    if config.agent.method == "guided":
        push = Bernoulli(logits=outputs[:, -2])
        log_probs = log_probs + push.log_prob(pushed.float())
        loss = (
            loss
            - ppo.push_entropy * push.entropy()
            + hint_weight * functional.binary_cross_entropy(push.probs, hints, reduction="none")
        )
    inverse, chance = (
        compute_naive_inverse_loss(policy, batch, envs, embed),
        np.log(discrete_sizes).sum() + continuous_size / 3,
    )
    loss = loss + ppo.inverse * min(1, max(0.05, 4 * (1 - inverse.item() / chance))) * inverse
    cluster_ids = cluster_recurring_frames(batch.frames, batch.visits)
    frame_by_cluster = {cluster_ids[frame]: frame for frame in reversed(frame_indices) if cluster_ids[frame] != EMPTY}
    recurring = [embed(frame) for frame in frame_by_cluster.values()]
    for first, second in itertools.permutations(recurring, 2):
        loss = loss + ppo.separation * functional.cosine_similarity(first, second, dim=0).relu() ** 8 / len(recurring)
    ratios = (log_probs - start_log_probs).exp()
    return (loss - torch.min(ratios * advantages, ratios.clamp(1 - ppo.clip, 1 + ppo.clip) * advantages)).mean()


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_the_naive_learners(case):
    config = make_config(*CASES[case], ppo={"inverse": 0.2, "continuous_entropy": 0.03})
    ppo, batch, digests = make_learner_and_batch(config)
    rng, pre_update = np.random.default_rng(0), ppo.compute_pre_update_outputs(batch, digests)
    (table,) = ppo.policy.encoder.parts[0]._windows.values()
    assert (not table._count_entries()) == (config.task.name in ("noisy", "distractor")), "shared where windows repeat"
    pre_update = pre_update._replace(
        log_probs=pre_update.log_probs + rng.normal(0, 0.3, pre_update.log_probs.shape)
    )  # some ratios clip
    core_targets = rng.random(batch.writes.shape) < 0.5
    if config.agent.method == "recall":
        core_targets = np.where(core_targets, np.nan, 3 * rng.random(core_targets.shape))
    ppo._reward_counter.has_bonuses = True  # otherwise the normalised advantages are all 0
    targets = compute_targets(ppo, pre_update, core_targets)
    ppo.policy.heads.rescale_values(targets.returns)
    envs, parameters = rng.permutation(config.batch.envs)[:-1], list(ppo.policy.parameters())

    ppo.policy.train()
    weights = make_loss_weights(ppo, config, 0.3)
    host_inputs = ppo.build_inputs(pre_update.view, targets, envs, weights)
    actual_loss, _ = ppo.compute_loss(pre_update.view, ppo.runner.upload_inputs(host_inputs))
    ppo.policy.eval()
    expected_loss = compute_naive_loss(ppo.policy, config, batch, targets, envs, hint_weight=0.3)

    torch.testing.assert_close(actual_loss, expected_loss, rtol=1e-4, atol=1e-5)
    for name, actual, expected in zip(
        dict(ppo.policy.named_parameters()),
        *(torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in (actual_loss, expected_loss)),
        strict=True,
    ):
        # One slot's attention has no gradient, and no frame of `distractor` follows a reward.
        is_unused = "recall with one slot" in case or ("reward_weight" in name and config.task.name == "distractor")
        assert expected.abs().max() > 0 or is_unused
        assert (
            actual - expected
        ).norm() <= 2e-3 * expected.norm() + 1e-6  # a centred bias's gradient is rounding error


@pytest.mark.parametrize("case", CASES)
def test_learner_and_actor_agree_on_log_probabilities(case):
    config = make_config(*CASES[case], envs=16, steps=20)
    ppo, batch, digests = make_learner_and_batch(config)
    ppo.policy.get_segment_layout().check(batch, config.batch.envs)
    assert batch.log_probs.std() > 0.01
    np.testing.assert_allclose(ppo.compute_pre_update_outputs(batch, digests).log_probs, batch.log_probs, atol=1e-4)


@pytest.mark.parametrize(
    ("task", "agent"),
    [
        (CLOCK, {"capacity": 2}),
        (CLOCK, {"clock": 3} | PREVIOUS_INPUTS),
        (CLOCK, {"method": "lstm"}),
        (COCKPIT, {"method": "gru", "encoder": "plain"}),
    ],
)
def test_a_truncation_bootstraps_from_the_final_frame_and_memory_and_a_termination_does_not(task, agent):
    config = make_config(task, agent, envs=8, ppo={"gae_lambda": 0})
    ppo, batch, digests = make_learner_and_batch(config)
    assert batch.terminated.any() and batch.truncated.any() and not batch.done[:, -1].all()
    returns = compute_targets(ppo, ppo.compute_pre_update_outputs(batch, digests)).returns.ravel()
    _, next_values = compute_naive_outputs(
        ppo.policy, config, batch, range(8), make_naive_embedder(ppo.policy, config, batch.frames)
    )
    next_values = (next_values * ppo.policy.heads.values.statistics[1]).numpy()
    expected = batch.rewards.ravel() + config.ppo.gamma * np.where(batch.terminated.ravel(), 0, next_values)
    np.testing.assert_allclose(returns, expected, atol=1e-4)


def test_the_pooled_encoder_is_translation_invariant_and_learns_the_mean_only_from_minibatches():
    config = make_config(
        {"name": "mortar"}, {"encoder": "pooled"}, ppo={"learning_rate": 1e-9, "minibatches": 1, "epochs": 40}
    )
    ppo, batch, digests = make_learner_and_batch(config)
    encoder, frames = ppo.policy.encoder.parts[0], torch.zeros(3, 84, 84, 3, dtype=torch.uint8)
    frames[0, 12:17, 12:17] = frames[1, 52:57, 32:37] = 255
    with torch.no_grad():
        encoder.linear.weight.zero_()
    first, moved, absent = encoder.encode_unnormalised(frames)
    assert torch.allclose(first, moved, atol=1e-5) and not torch.allclose(first, absent, atol=0.1)

    pre_update = ppo.compute_pre_update_outputs(batch, digests)
    assert not encoder.mean.any()
    ppo.update(pre_update, np.zeros(len(digests)), 0)
    frame_indices = sorted({*batch.observations.ravel(), *compute_slot_history(batch).ravel()} - {EMPTY})
    torch.testing.assert_close(
        encoder.mean,
        encoder.encode_unnormalised(torch.tensor(get_images(batch)[frame_indices])).mean(0),
        atol=2e-3,
        rtol=0,
    )


def test_the_pooled_encoders_output_is_invariant_to_the_scale_of_later_layers():
    encoder = PooledEncoder(Box(0, 255, (84, 84, 3), np.uint8), 64)
    frames = torch.randint(256, (4, 84, 84, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    before = encoder.encode_unnormalised(frames)
    with torch.no_grad():
        for convolution in encoder.convolutions[1:]:
            convolution.weight *= 10
    torch.testing.assert_close(encoder.encode_unnormalised(frames), before, atol=1e-3, rtol=0)


def test_no_transition_or_memory_spans_two_episodes():
    ppo, batch, _ = make_learner_and_batch(make_config(CLOCK, {"capacity": 3}, envs=16, steps=30))
    episodes, times = decode_episode_and_step(get_images(batch))
    memories = compute_slot_frame_indices(ppo.policy.get_step_history(batch))
    assert (memories == compute_slot_history(batch)).all()
    observations, filled, not_terminated = batch.observations, memories != EMPTY, ~batch.terminated
    assert filled.any() and batch.truncated.any()
    assert (episodes[memories] == episodes[observations][..., None])[filled].all()
    assert (times[memories] < times[observations][..., None])[filled].all()
    assert (episodes[batch.next_observations] == episodes[observations])[not_terminated].all()
    assert (times[batch.next_observations] == times[observations] + 1)[not_terminated].all()
    assert (times[observations[:, 1:]] == 0)[batch.done[:, :-1]].all()
    assert sorted(batch.episodes.lengths) == sorted(times[observations][batch.done] + 1)


def test_an_empty_slot_differs_from_a_black_frame():
    config = make_config(CLOCK, {})
    policy, black = make_learner_and_batch(config)[0].policy, np.zeros((1, 12, 12, 3), np.uint8)
    embed = make_naive_embedder(policy, config, Frames([black], np.array([[0]])))
    empty, occupied = (run_naive_step(policy, config, embed, 0, [slot], 0, None)[0] for slot in (EMPTY, 0))
    assert not torch.allclose(empty, occupied)


def test_frames_that_differ_only_by_noise_are_one_cluster():
    batch = make_learner_and_batch(make_config({"name": "memory"}, {}, envs=8, steps=32))[1]
    observed_indices = batch.observations.ravel()
    noise = np.random.default_rng(0).integers(-8, 9, (len(observed_indices), 84, 84, 3))
    noisy = (get_images(batch)[observed_indices] + noise).clip(0, 255).astype(np.uint8)
    clean_clusters = cluster_recurring_frames(batch.frames, batch.visits)[observed_indices]
    noisy_clusters = cluster_recurring_frames(
        Frames([noisy], np.arange(len(observed_indices))[:, None]), np.ones(len(observed_indices), int)
    )
    assert len(set(clean_clusters)) > 10
    assert ((clean_clusters == EMPTY) == (batch.visits[observed_indices] == 1)).all()
    assert ((noisy_clusters[:, None] == noisy_clusters) == (clean_clusters[:, None] == clean_clusters)).all()


@pytest.mark.parametrize("task", [{"name": "distractor"}, COCKPIT])
def test_merging_keeps_each_value_once_and_every_step_its_frame(task):
    config = make_config(task, {"capacity": 2})
    parts = [make_learner_and_batch(config, seed=seed)[1] for seed in (0, 1, 0)]
    batch, digests = segment.merge_segments(list(parts))
    assert len(set(digests)) == len(batch.frames) < sum(len(part.frames) for part in parts)
    assert all(len(np.unique(table, axis=0)) == len(table) for table in batch.frames.tables)
    for get_indices in (
        lambda source: source.observations,
        lambda source: source.next_observations,
        lambda source: source.state["slot_frame_indices"],
    ):
        present = get_indices(batch).ravel() != EMPTY
        assert (present == np.concatenate([get_indices(part).ravel() != EMPTY for part in parts])).all()
        expected_components = zip(*(part.frames[get_indices(part).ravel()] for part in parts), strict=True)
        for actual, expected in zip(batch.frames[get_indices(batch).ravel()], expected_components, strict=True):
            assert (actual == np.concatenate(expected))[present].all()


def test_an_image_is_stored_and_encoded_once_although_other_components_change():
    ppo, batch, _ = make_learner_and_batch(make_config(COCKPIT, {}))
    depths = batch.frames.tables[1]
    assert depths.shape == (2, 40, 37, 2) and len(batch.frames) > 36 and set(depths.ravel()) == {900, 1000}
    encoded, encoder = [], ppo.policy.encoder.parts[1]
    encoder.norm.register_forward_hook(lambda module, inputs, output: encoded.append(len(output)))
    ppo.compute_pre_update_outputs(batch, [])
    assert encoded == [2]


def test_the_window_table_is_cleared_at_its_size_limit_and_stays_exact(monkeypatch):
    monkeypatch.setattr(windows, "MAX_WINDOWS", 500)
    config, sizes = make_config(CLOCK, {}), []
    encoder = make_learner_and_batch(config)[0].policy.encoder.parts[0]
    table = windows.WindowTable(encoder, [(8, 4), (4, 2), (3, 2)])
    for seed in range(12):
        _, batch, _ = make_learner_and_batch(config, seed=seed)
        actual = table.encode(table.compute_cells(get_images(batch)))
        torch.testing.assert_close(
            actual, encoder.encode_unnormalised(torch.tensor(get_images(batch))), atol=1e-4, rtol=1e-4
        )
        sizes.append(table._count_entries())
    assert max(sizes) < 800


@pytest.mark.parametrize("method", ["vsmm-frequency", "vsmm-autoencoder"])
def test_the_bonus_rewards_the_step_that_chose_the_memory_and_only_after_the_warm_up(method, monkeypatch):
    config = make_config(CLOCK, {"method": method}, novelty={"beta": 0.5, "warmup_steps": 100, "decay": 0})
    ppo, batch, digests = make_learner_and_batch(config)
    novelty, recorded_rewards, advantages = np.random.default_rng(0).random(len(digests)), [], ppo.compute_advantages
    monkeypatch.setattr(
        ppo,
        "compute_advantages",
        lambda pre_update, rewards, _: recorded_rewards.append(rewards) or advantages(pre_update, rewards),
    )
    metrics = [ppo.update(ppo.compute_pre_update_outputs(batch, digests), novelty, step) for step in (99, 100)]

    stored_indices = np.where(batch.writes, batch.observations, compute_slot_history(batch)[..., 0])
    scores = np.where(stored_indices == EMPTY, 0, novelty[stored_indices])
    expected = 0.5 * np.clip((scores - scores.mean(0)) / scores.std(0).clip(1e-8), 0, 1)  # λ = 0: this step's own μ, σ
    assert (recorded_rewards[0] == batch.rewards).all()
    np.testing.assert_allclose(recorded_rewards[1] - batch.rewards, expected, atol=1e-6)
    assert metrics[0]["intrinsic_reward"] == pytest.approx(expected.mean())


def test_a_loss_that_is_not_finite_is_an_error():
    ppo, batch, digests = make_learner_and_batch(make_config(CLOCK, {"method": "vsmm"}))
    pre_update = ppo.compute_pre_update_outputs(batch, digests)
    with pytest.raises(RunError, match="not finite"):
        ppo.update(pre_update._replace(values=pre_update.values * np.nan), None, 0)


def test_a_restored_learner_continues_identically_to_the_original():
    config = make_config(CLOCK, {"method": "vsmm-frequency"}, novelty={"warmup_steps": 0})
    (first, batch, digests), second = make_learner_and_batch(config), make_learner_and_batch(config, seed=1)[0]
    novelty = np.random.default_rng(0).random(len(digests))
    first.update(first.compute_pre_update_outputs(batch, digests), novelty, 0)
    second.restore(*first.snapshot())
    for ppo in (first, second):
        ppo.update(ppo.compute_pre_update_outputs(batch, digests), novelty, 1)
    np.testing.assert_equal(get_module_arrays(second.policy), get_module_arrays(first.policy))
    np.testing.assert_equal(second.snapshot(), first.snapshot())


def test_an_out_of_range_continuous_action_mean_is_reduced_without_overflow():
    ppo, batch, digests = make_learner_and_batch(make_config(COCKPIT, {"method": "recall"}))
    heads = ppo.policy.heads
    means = heads.layer.bias.data[sum(heads.discrete_action_sizes) :][: heads.continuous_action_size]
    means += 30
    before = means.clone()
    pre_update = ppo.compute_pre_update_outputs(batch, digests)
    ppo.update(pre_update._replace(log_probs=pre_update.log_probs - 200), None, 0)
    assert (means < before).all()


def test_recall_raises_when_its_weights_are_not_finite():
    ppo, batch, digests = make_learner_and_batch(make_config(CLOCK, {"method": "recall"}))
    ppo.policy.core.reader.query.weight.data.fill_(np.nan)
    with pytest.raises(RunError, match="not finite"):
        ppo.update(ppo.compute_pre_update_outputs(batch, digests), None, 0)


@pytest.mark.parametrize("collide", [False, True])
def test_windows_get_equal_ids_only_if_they_are_equal(collide, monkeypatch):
    if collide:
        monkeypatch.setattr(windows, "_get_hash_factors", lambda count: np.zeros(count, np.uint32))
    rng, layer = np.random.default_rng(0), windows._Layer()
    grids = [128 * rng.integers(2, size=(40, 5, 5, 8), dtype=np.uint8) for _ in range(3)]
    for grid in grids:
        window_ids = layer.assign_ids(grid)
        np.testing.assert_array_equal(layer.windows[window_ids], grid)
    assert len(layer) == len(np.unique(np.reshape(grids, (-1, 8)), axis=0))


@pytest.mark.parametrize(("max_kl", "step_count"), [(0, 4), (1e-12, 1)])
def test_steps_above_the_kl_limit_are_skipped_except_the_first(max_kl, step_count, monkeypatch):
    ppo, batch, digests = make_learner_and_batch(make_config(CLOCK, {"method": "gru"}, ppo={"max_kl": max_kl}))
    scales, take_step = [], ppo._optimizer.step
    monkeypatch.setattr(ppo._optimizer, "step", lambda loss, scale: scales.append(scale) or take_step(loss, scale))
    pre_update = ppo.compute_pre_update_outputs(batch, digests)
    ppo.update(pre_update._replace(log_probs=pre_update.log_probs + 0.1), None, 0)
    assert np.count_nonzero(scales) == step_count


@pytest.mark.parametrize(
    ("task", "is_sparse"), [({"name": "distractor", "options": {"length": 20}}, True), (CLOCK, False)]
)
def test_only_sparse_rewards_change_lambda_and_the_weights_of_the_entropy_and_the_value(task, is_sparse):
    def update(**settings):
        ppo, batch, digests = make_learner_and_batch(make_config(task, {"method": "gru"}, steps=32, ppo=settings))
        metrics = ppo.update(ppo.compute_pre_update_outputs(batch, digests), None, 0)
        return [metrics[name] for name in ("gradient_norm", "value_loss", "policy_loss")]

    sparse_settings = {"gae_lambda": 0.95**3, "action_entropy": 0.02, "value_weight": 0.3} if is_sparse else {}
    assert update() == pytest.approx(update(adapt_to_sparsity=False, **sparse_settings), rel=1e-3)
