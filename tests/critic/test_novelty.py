import imagehash
import numpy as np
import pytest
import torch
from PIL import Image
from support import make_frames, make_image_spaces, make_small_config

from vsmm.common.data.frames import compute_digest
from vsmm.critic_service.hashes import compute_perceptual_hash
from vsmm.critic_service.sources import make_source
from vsmm.envs.builtin.distractor import draw_frame

FRAMES = np.stack([draw_frame(number) for number in range(4)])
DIGESTS = [compute_digest(frame) for frame in FRAMES]
parametrize_sources = pytest.mark.parametrize("name", ["exact", "phash", "autoencoder"])


def make_restored_source(name, shape=FRAMES.shape[1:], state=None, batch=0, **settings):
    source = make_source(make_small_config(novelty={"source": name, **settings}), make_image_spaces(shape))
    source.restore(batch, state)
    return source


def score_batches(source, batches, visits=(900, 97, 3, 0)):
    for batch in batches:
        novelty, metrics = source.score(batch, DIGESTS, make_frames(FRAMES), np.array(visits))
        source.learn()
    return novelty, metrics


@parametrize_sources
def test_rare_frames_are_more_novel_than_common_ones(name):
    novelty, _ = score_batches(make_restored_source(name), range(1, 150))
    assert novelty[0] < novelty[1] < novelty[2]
    assert novelty[1] < novelty[3]


def test_frequency_novelty_matches_a_worked_example():
    source = make_restored_source("exact")
    assert score_batches(source, [1], (6, 2, 0, 0))[0].tolist() == [1 - 6 / 8, 1 - 2 / 8, 1, 1]
    assert score_batches(source, [2], (0, 2, 6, 0))[0].tolist() == [1 - 6 / 16, 1 - 4 / 16, 1 - 6 / 16, 1]


def test_colliding_frames_share_a_count_and_are_reported():
    frames = FRAMES.copy()
    frames[1] = frames[0]
    frames[1, 0, 0, 0] ^= 1
    assert compute_perceptual_hash(frames[1]).hex() == str(imagehash.phash(Image.fromarray(frames[0])))
    arguments = 1, [compute_digest(frame) for frame in frames], make_frames(frames), np.array([1, 3, 2, 2])
    novelty, metrics = make_restored_source("phash").score(*arguments)
    assert (novelty.tolist(), metrics) == ([0.5, 0.5, 0.75, 0.75], {"distinct_hashes": 3, "collision_share": 0.5})
    assert make_restored_source("exact").score(*arguments)[1] == {"distinct_hashes": 4, "collision_share": 0}


@pytest.mark.parametrize(("norm", "expected"), [("l1", [0.5, 1.5, 1.0]), ("l2", [0.5, 1.5, 1.25**0.5])])
def test_reconstruction_error_matches_a_worked_example(norm, expected):
    """An autoencoder that always outputs 0.5, on frames that are white (1), black (−1), and half of each."""
    source, frames = make_restored_source("autoencoder", (10, 14, 1), norm=norm), np.zeros((3, 10, 14, 1), np.uint8)
    frames[0], frames[2, :5] = 255, 255
    with torch.no_grad():
        source.network.parts[0].patch_out.weight.zero_()
        source.network.parts[0].patch_out.bias.fill_(0.5)
    errors, metrics = source.score(1, [], make_frames(frames), np.array([3, 1, 0]))
    np.testing.assert_allclose(errors, expected, rtol=1e-5)
    assert metrics["autoencoder_loss"] == pytest.approx((3 * 0.5 + 1.5) / 4)


@parametrize_sources
def test_a_restored_source_continues_exactly_and_compute_novelty_has_no_side_effects(name):
    first = make_restored_source(name)
    score_batches(first, range(1, 4))
    second = make_restored_source(name, state=first.snapshot(3), batch=3)
    second.compute_novelty(DIGESTS, make_frames(FRAMES))
    np.testing.assert_equal(score_batches(second, range(4, 7)), score_batches(first, range(4, 7)))
