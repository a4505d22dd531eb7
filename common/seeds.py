"""Environment seeds: below 2³¹ for training and at least 2³¹ for evaluation, so they are disjoint.

All fit in 32 bits, which older environments require.
"""

import numpy as np

from .errors import RunError

SEED_RANGE_SIZE = 2**31
SEEDS_PER_ATTEMPT = 2**20


def _compute_base_seed(seed: int) -> int:
    """Hash `seed`, so that neighbouring seeds are far apart and a study's runs share no environments."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


def make_training_seeds(seed: int, restart_count: int, first_index: int, count: int) -> list[int]:
    """Seeds for `count` environments from `first_index`, unique per (restart_count, index) pair within a run."""
    if first_index + count > SEEDS_PER_ATTEMPT or restart_count >= SEED_RANGE_SIZE // SEEDS_PER_ATTEMPT:
        raise RunError(
            f"No unused environment seeds are left: a run may be started {SEED_RANGE_SIZE // SEEDS_PER_ATTEMPT:,} "
            f"times, with {SEEDS_PER_ATTEMPT:,} new environments each time."
        )
    start = _compute_base_seed(seed) + restart_count * SEEDS_PER_ATTEMPT + first_index
    return [(start + offset) % SEED_RANGE_SIZE for offset in range(count)]


def make_evaluation_seeds(seed: int, count: int) -> list[int]:
    start = _compute_base_seed(seed)
    return [SEED_RANGE_SIZE + (start + offset) % SEED_RANGE_SIZE for offset in range(count)]


def convert_to_vector_seed(seed: int) -> int:
    """Native `VectorEnv`s need `seed` plus a row's index to fit in 31 bits.

    An evaluation seed moves by half that range, which its run's training reaches only after 1,000 restarts.
    """
    shifted_seed = seed + SEED_RANGE_SIZE // 2 * (seed >= SEED_RANGE_SIZE)
    return shifted_seed % SEED_RANGE_SIZE % (SEED_RANGE_SIZE - SEEDS_PER_ATTEMPT)
