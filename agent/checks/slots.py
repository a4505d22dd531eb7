"""Validation of slot readers and eviction policies."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ...common.data.spaces import Spaces
from ..plugins import require_output_size, require_shape
from ..previous import PreviousInputLayer
from ..slots.interfaces import EvictionPolicy, SlotContext, SlotReader, Slots
from ..slots.registry import call_reader
from .faults import EXAMPLE_SPACES, check_gradients, report_exceptions, require_condition, tensors_differ

ENV_COUNT, STEP_COUNT, SLOT_COUNT = 3, 7, 9  # all different, so that a wrong axis causes a shape mismatch


def _map_tensors[Fields: (Slots, SlotContext)](fields: Fields, function: Callable[[Tensor], Tensor]) -> Fields:
    names = [name for name in fields.__dataclass_fields__ if isinstance(getattr(fields, name), Tensor)]
    return replace(fields, **{name: function(getattr(fields, name)) for name in names})


def _make_arguments(embedding_size: int, spaces: Spaces) -> tuple[Tensor, Slots, Tensor, SlotContext]:
    """Example arguments for a reader. All slots are masked at step 0, and the last three at every step."""
    shape = ENV_COUNT, SLOT_COUNT
    discrete_actions = [torch.randint(count, shape) for count in spaces.discrete_action_sizes]
    previous_inputs = torch.stack(
        [*discrete_actions, *torch.randn(spaces.continuous_action_size + 1, *shape)], dim=-1
    ).float()
    episode_steps = torch.arange(SLOT_COUNT).repeat(ENV_COUNT, 1)
    input_layer = PreviousInputLayer(spaces, embedding_size, action=True, reward=True)
    slots = Slots(torch.randn(*shape, embedding_size), episode_steps, torch.rand(shape), previous_inputs, input_layer)
    steps = torch.arange(STEP_COUNT).repeat(ENV_COUNT, 1)
    counters = steps, steps // 3, steps % 3, torch.rand(steps.shape)
    context = SlotContext(*counters, SLOT_COUNT - 1, previous_inputs[:, :STEP_COUNT], input_layer)
    return torch.randn(*steps.shape, embedding_size), slots, episode_steps[:, None] < steps[..., None], context


def check_reader(reader: SlotReader, embedding_size: int, spaces: Spaces = EXAMPLE_SPACES) -> None:
    require_output_size(reader)
    inputs, slots, mask, context = _make_arguments(embedding_size, spaces)

    def run_reader(
        inputs: Tensor = inputs, slots: Slots = slots, mask: Tensor = mask, context: SlotContext = context
    ) -> Tensor:
        with report_exceptions(
            reader, "forward", {"inputs": inputs, "slots.tokens": slots.tokens, "attention_mask": mask}
        ):
            features, weights, action_logits, _, joint_logits = call_reader(reader, inputs, slots, mask, context)
        parts = [tensor for tensor in (features, action_logits, joint_logits) if tensor is not None]
        assert weights is not None
        require_condition(
            all(tensor.isfinite().all() for tensor in (*parts, weights)),
            reader,
            "forward returns values that are not finite. At an episode's first step attention_mask is all false, "
            "and a softmax over −inf is NaN.",
        )
        return torch.cat(parts, dim=-1)

    def require_equal(actual: Tensor, expected: Tensor, message: str) -> None:
        require_condition(not tensors_differ(actual, expected), reader, f"forward {message}")

    with torch.no_grad():
        reader.eval()
        outputs = run_reader()
        require_equal(run_reader(), outputs, "returns different outputs for the same arguments. Keep no state in self.")
        for step in range(STEP_COUNT):
            other_tokens = torch.where(mask[:, step, :, None], slots.tokens, torch.randn_like(slots.tokens))
            message = "reads slots that attention_mask hides. In training those hold future frames and other episodes."
            require_equal(run_reader(slots=replace(slots, tokens=other_tokens))[:, step], outputs[:, step], message)
        order, visible = torch.randperm(SLOT_COUNT), slice(STEP_COUNT - 1)
        for selection, message in (
            (order, "depends on the order of the slots, which is arbitrary. Use slots.episode_steps."),
            (visible, "depends on the number of masked slots, which is padding. Count with attention_mask."),
        ):
            selected_slots = _map_tensors(slots, lambda tensor, selection=selection: tensor[:, selection])
            require_equal(run_reader(slots=selected_slots, mask=mask[..., selection]), outputs, message)
        for step in range(STEP_COUNT):
            step_context = _map_tensors(context, lambda tensor, step=step: tensor[:, step, None])
            message = "returns different outputs for one step than for many, so inference and training would not match."
            require_equal(
                run_reader(inputs[:, [step]], slots, mask[:, [step]], step_context), outputs[:, [step]], message
            )
        first_slots, first_context = (_map_tensors(fields, lambda tensor: tensor[:1]) for fields in (slots, context))  # pyright: ignore
        message = "mixes environments. Process the N rows independently."
        require_equal(run_reader(inputs[:1], first_slots, mask[:1], first_context), outputs[:1], message)  # pyright: ignore

    reader.train()
    inputs, tokens = inputs.clone().requires_grad_(), slots.tokens.clone().requires_grad_()
    outputs = run_reader(inputs, replace(slots, tokens=tokens))
    if outputs.requires_grad:  # a reader may use only the slots' actions and rewards
        check_gradients(reader, "forward", (outputs * torch.randn_like(outputs)).sum(), [inputs, tokens])
    reader.eval()


def score_example_slots(policy: EvictionPolicy, slots: Slots, context: SlotContext) -> Tensor:
    with torch.no_grad(), report_exceptions(policy, "forward", {"slots.tokens": slots.tokens}):
        scores = policy.eval()(slots, context)
    require_shape(policy, "forward", scores, tuple(slots.episode_steps.shape))
    require_condition(not scores.isnan().any(), policy, "forward gives NaN.")
    return scores


def make_eviction_arguments(embedding_size: int, spaces: Spaces, capacity: int) -> tuple[Slots, SlotContext]:
    _, slots, _, context = _make_arguments(embedding_size, spaces)
    slots = _map_tensors(slots, lambda tensor: tensor[:, torch.arange(capacity + 1) % SLOT_COUNT])
    shape, steps = (ENV_COUNT, capacity + 1), torch.arange(capacity + 1).repeat(ENV_COUNT, 1)
    noise, novelty, attention_sum = torch.rand(3, *shape)
    slots = replace(
        slots,
        episode_steps=steps,
        novelty=novelty,
        attention_sum=attention_sum,
        draw_noise=lambda shape: noise[: shape[0]],
    )
    return slots, replace(
        _map_tensors(context, lambda tensor: tensor[:, -1]), episode_step=steps[:, -1], capacity=capacity
    )


def check_eviction_policy(policy: EvictionPolicy, embedding_size: int) -> None:
    slots, context = make_eviction_arguments(embedding_size, EXAMPLE_SPACES, SLOT_COUNT - 1)
    scores = score_example_slots(policy, slots, context)

    def require_equal(slots: Slots, context: SlotContext, expected: Tensor, message: str) -> None:
        is_equal = not tensors_differ(score_example_slots(policy, slots, context), expected)
        require_condition(is_equal, policy, f"forward {message}")

    require_equal(slots, context, scores, "returns different scores for the same arguments. Use slots.noise to sample.")
    first_slots, first_context = _map_tensors(slots, lambda x: x[:1]), _map_tensors(context, lambda x: x[:1])
    require_equal(first_slots, first_context, scores[:1], "mixes environments. Process the N rows independently.")
    if "noise" not in vars(slots):  # a random policy may depend on the slot index
        order = torch.cat([torch.arange(SLOT_COUNT - 1).roll(3), torch.tensor([SLOT_COUNT - 1])])
        message = "depends on the order of the stored slots, which is arbitrary. Use slots.episode_steps."
        require_equal(_map_tensors(slots, lambda tensor: tensor[:, order]), context, scores[:, order], message)
    _check_eviction_loss(policy, embedding_size)


def _check_eviction_loss(policy: EvictionPolicy, embedding_size: int) -> None:
    _, slots, mask, context = _make_arguments(embedding_size, EXAMPLE_SPACES)
    weights = torch.rand(ENV_COUNT, 2, STEP_COUNT, SLOT_COUNT).softmax(-1) * mask[:, None]
    predictions, novelty = torch.rand(2, ENV_COUNT, SLOT_COUNT)
    novelty[:, -2:] = torch.nan
    slots = replace(slots, tokens=slots.tokens.requires_grad_(), novelty=predictions)
    tensors = {"slots.tokens": slots.tokens, "attention_mask": mask, "attention_weights": weights, "novelty": novelty}
    with report_exceptions(policy, "compute_loss", tensors):
        loss = policy.train().compute_loss(slots, context, mask, weights, novelty)
    if loss is None:
        require_condition(
            not any(parameter.requires_grad for parameter in policy.parameters()) or policy.extra_loss() is not None,
            policy,
            "compute_loss is missing, so its parameters never learn: no gradient passes through an eviction.",
        )
        return
    require_shape(policy, "compute_loss", loss, ())
    require_condition(
        loss.isfinite(), policy, f"compute_loss returns {loss.item()}. Unknown entries of `novelty` are NaN."
    )
    check_gradients(policy, "compute_loss", loss, [slots.tokens])
