"""Reference implementation of `recall` that loops over steps, heads and a list of slots."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional


@dataclass(eq=False)
class Slot:
    frame: int
    step: int
    duplicate_count: float
    previous: list
    attention_sum: float = 0.0
    max_use: float | None = None  # peak attention weight, relative to uniform, once it is not protected


class ReadResult(NamedTuple):
    outputs: torch.Tensor  # of the heads, and then the pointer's logits
    duplicate_count: float
    position_logits: list  # per stored slot, of the last head
    mean_count_logit: torch.Tensor
    weights: list  # per stored slot, of each head


def embed_previous(layer, discrete_sizes, previous, reward_size):
    """Embed `previous`, the previous action and reward."""
    *action, reward = map(float, previous)
    inputs = [float(action[part] == value) for part, count in enumerate(discrete_sizes) for value in range(count)]
    inputs += [min(1, max(-1, value)) for value in action[len(discrete_sizes) :]]
    return layer.linear(torch.tensor([*inputs, math.copysign(math.log1p(abs(reward) / reward_size), reward)]))


def compute_token(policy, embed, slot):
    signed_previous = [*slot.previous[:-1], np.sign(slot.previous[-1])]
    return embed(slot.frame) + embed_previous(
        policy.core.input_layer, policy.spaces.discrete_action_sizes, signed_previous, 0.5
    )


def compute_position_logit(positions, head, slot_step, step, reward_count):
    harmonics = torch.tensor([round(2048 * 2 ** -(0.1 + index * 8.9 / 31)) for index in range(32)])
    clocks = [(step, positions.age_weights[:, head, 0], 1)] + [
        (speed * min(reward_count, 127), positions.reward_weights[:, index, head].T, 1 if reward_count else 1 / 8)
        for index, speed in enumerate(range(-1, 7))
    ]
    total = 0
    for clock, (cosine_weights, sine_weights), scale in clocks:
        phases = 2 * math.pi * harmonics * (slot_step - clock) / 4096
        total = total + 2 * scale * (cosine_weights @ phases.cos() + sine_weights @ phases.sin())
    return total


def get_continuous_entries(policy, batch, frame):
    numbers = policy.spaces.components[-1]
    return batch.frames[[frame]][-1][0][np.equal(numbers.codes, 0)] if numbers.kind == "numbers" else np.zeros(0)


def embed_deltas(policy, batch, n, t, frame=None):
    """For the frame at step `t`, or for `frame` if that follows step t − 1 in its episode."""
    if policy.deltas is None:
        return 0
    entries = get_continuous_entries(policy, batch, batch.observations[n, t] if frame is None else frame)
    if frame is None and batch.first[n, t]:
        previous_entries = entries
    elif t:
        previous_entries = get_continuous_entries(policy, batch, batch.observations[n, t - 1])
    else:
        previous_entries = batch.state["previous_entries"][n, :-1]
    return policy.deltas.linear(policy.deltas.moments(torch.tensor(entries - previous_entries).float()))


def compute_joint_logits(pointer, action_sizes, features, tokens, previous_inputs, matches):
    """The last three arguments have an entry for each slot, and one for the current frame."""
    sums = torch.zeros(*action_sizes, 6)
    for token, previous, match in zip(tokens, previous_inputs, matches, strict=True):
        if min(action := tuple(map(int, previous[: len(action_sizes)]))) >= 0:
            keys = pointer.key(0.3 * token) + pointer.reward_weight[:, 0] * float(np.sign(previous[-1]))
            sums[action] += torch.cat([keys, match * keys[[0, 2]]])
    sums = sums.flatten(0, -2).sign() * sums.flatten(0, -2).abs().log1p()
    query = 0.3 * pointer.query @ functional.layer_norm(features, (128,)) + 10 * pointer.query_bias[:, 0]
    own_logits = torch.cat([sums, pointer.hidden_layer(sums).relu()], dim=1) @ query
    return own_logits + 3 * (sums[:, 0] @ pointer.relations[0] + sums[:, 1] @ pointer.relations[1])


def read_slots(policy, embed, frame, deltas, previous, slots, capacity, step, reward_count, steps_since_reward):
    reader, reward_size = policy.core.reader, float(policy.heads.values.reward_size)
    action_sizes, gain = policy.spaces.discrete_action_sizes, 0.3 if policy.spaces.continuous_action_size else 1
    x = embed(frame) + deltas + embed_previous(policy.previous, action_sizes, previous, reward_size)
    tokens = [compute_token(policy, embed, slot) for slot in slots]
    cosines = [functional.cosine_similarity(embed(frame), embed(slot.frame), 0).item() for slot in slots]
    duplicate_count = sum(math.exp(50 * (cosine - 1)) for cosine in cosines)
    content_query, mixed_query, predecessor_query, count_query = (reader.query(x) / 8).chunk(4)
    matches_by_step = {
        slot.step: (predecessor_query @ token - 4).sigmoid()
        for slot, token in zip(slots, tokens, strict=True)
        if step - slot.step <= capacity
    }
    mixtures, head_weights, reading, head_logits = [], [], 0 * x, ([], [], [])
    for slot, token in zip(slots, tokens, strict=True):
        mixed_bias, bias = (
            compute_position_logit(reader.positions, head, slot.step, step, reward_count) for head in (0, 1)
        )
        successor_bias = 10 * reader.successor_weight * matches_by_step.get(slot.step - 1, 0)
        head_logits[0].append(content_query @ token - 10 * reader.duplicate_weight * math.log1p(slot.duplicate_count))
        head_logits[1].append(mixed_query @ token + mixed_bias + successor_bias)
        head_logits[2].append(bias)
    for logits in head_logits if slots else ():
        weights = torch.stack(logits).softmax(0)
        if logits is head_logits[2]:
            weights = weights - (-torch.stack(logits)).softmax(0) + 1 / len(slots)
        mixtures.append(weights @ torch.stack(tokens))
        head_weights.append(weights.abs().tolist())
    if slots:
        reading = gain * functional.layer_norm(reader.value(torch.cat(mixtures)), (64,), eps=1e-2)
    count_logits, count_vector, whole_counts = torch.zeros(0), 0, torch.arange(65)
    if tokens:
        count_logits = 1.5 * torch.stack(tokens) @ count_query
    for counter, sign in zip(reader.counters, (1, -1), strict=True):
        table = 4 * (1 + whole_counts[:, None] / 4).log() * counter.slope + 10 * counter.count_embeddings
        count_vector = count_vector + (1 - (whole_counts - (sign * count_logits).sigmoid().sum()).abs()).relu() @ table
    hidden = reader.first_layer(torch.cat([x, reading, x * reader.reading_factor(reading)]))
    features = reader.second_layer(
        (hidden + 3 * reader.timer[min(steps_since_reward, 15)] + gain * count_vector).relu()
    ).relu()
    previous_inputs = [*(slot.previous for slot in slots), previous]
    matches = [*(matches_by_step.get(slot.step - 1, 0) for slot in slots), 0]
    joint_logits = compute_joint_logits(reader.pointer, action_sizes, features, [*tokens, x], previous_inputs, matches)
    return ReadResult(
        torch.cat([apply_heads(policy, x, features, step), joint_logits]),
        duplicate_count,
        head_logits[2],
        count_logits.sum() / (len(slots) + 3),
        list(zip(*head_weights, strict=True)),
    )


def apply_heads(policy, x, features, episode_step):
    outputs, network = policy.heads.layer(features), policy.heads.value_network
    if network is None:
        return outputs
    phases = episode_step * torch.tensor([2 ** -(1 + index / 2) for index in range(16)])
    clock = torch.cat([phases.sin(), phases.cos()])
    hidden = network.layers(torch.cat([x, features, clock]).detach())
    return outputs + functional.pad((network.weight @ torch.cat([hidden, 3 * clock]))[None], (len(outputs) - 1, 0))


def predict_use_and_novelty(policy, embed, slot):
    token = compute_token(policy, embed, slot).detach()
    return policy.core.eviction_policy.use_predictor(token)[0], policy.core.novelty_predictor(token)[0]


def assert_evicts_lowest_score(policy, embed, candidates, write):
    """`candidates` end with the current frame, which a write of 0 evicts."""
    ages = [candidates[-1].step - slot.step for slot in candidates]
    scores = [
        sum(predict_use_and_novelty(policy, embed, slot)).item()
        + math.log(slot.attention_sum + 1e-3)
        + 1e4 * (age < (len(candidates) - 1) // 2)
        for slot, age in zip(candidates, ages, strict=True)
    ]
    assert scores[write - 1] == pytest.approx(min(scores), abs=1e-3)


def compute_outputs_and_loss(policy, batch, env_indices, embed, novelty_targets):
    """Return the heads' outputs per step and the memory's auxiliary loss. Also assert each frame's write index."""
    outputs, position_logits, novelty_errors, all_slots, state = [], [], [], [], batch.state
    count_penalties = []
    for n in env_indices:
        names = "slot_frame_indices", "episode_steps", "duplicate_counts", "previous_inputs", "attention_sum"
        slots = [Slot(*row) for row in zip(*(state[name][n].tolist() for name in names), strict=True) if row[0] >= 0]
        (step, reward_count, steps_since_reward), previous = state["step_counters"][n].tolist(), state["previous"][n]
        capacity, all_slots = state["slot_frame_indices"].shape[1], all_slots + slots
        for t, (frame, write) in enumerate(zip(batch.observations[n], batch.writes[n], strict=True)):
            if previous[-1]:
                reward_count, steps_since_reward = reward_count + 1, 0
            read_result = read_slots(
                policy,
                embed,
                frame,
                embed_deltas(policy, batch, n, t),
                previous,
                slots,
                capacity,
                step,
                reward_count,
                steps_since_reward,
            )
            outputs.append(read_result.outputs)
            position_logits += read_result.position_logits
            count_penalties.append(read_result.mean_count_logit**2)
            for slot, weights in zip(slots, read_result.weights, strict=True):
                slot.attention_sum += np.mean(weights)
                if step - slot.step >= capacity // 2:
                    slot.max_use = max(slot.max_use or 0.05, max(weights) * len(slots))
            all_slots.append(current := Slot(frame, step, read_result.duplicate_count, previous))
            if not np.isnan(target := novelty_targets[n, t]):
                novelty_errors.append((predict_use_and_novelty(policy, embed, current)[1] - float(target)) ** 2)
            if len(slots) < capacity:
                assert write == 1 + len(slots)
            else:
                assert_evicts_lowest_score(policy, embed, [*slots, current], write)
            if write:
                slots[write - 1 : write] = [current]
            step, steps_since_reward = step + 1, steps_since_reward + 1
            previous = [*batch.actions[n, t], batch.rewards[n, t]]
            if batch.done[n, t]:
                slots, step, reward_count, steps_since_reward = [], 0, 0, 0
                previous = [-1] * len(policy.spaces.discrete_action_sizes) + [0] * (
                    policy.spaces.continuous_action_size + 1
                )
    use_errors = [
        (predict_use_and_novelty(policy, embed, slot)[0] - math.log(slot.max_use)) ** 2
        for slot in all_slots
        if slot.max_use
    ]
    use_loss, novelty_loss = sum(use_errors) / (len(use_errors) + 1), sum(novelty_errors) / len(novelty_errors)
    position_penalty = torch.stack(position_logits).square().sum() / (len(position_logits) + 1)
    penalty = 5e-4 * position_penalty + 0.01 * torch.stack(count_penalties).mean()
    return torch.stack(outputs), 0.05 * use_loss + 0.05 * novelty_loss + penalty
