"""Cells of similar images, and the first-visit bonus that counts them."""

import numpy as np
import pytest
from support import ROOT, make_frames, make_small_config

from vsmm.common.data.cells import CellTable
from vsmm.common.data.frames import EMPTY
from vsmm.common.data.thumbnails import compute_descriptors
from vsmm.common.store.run_dir import RunDir
from vsmm.launch import Placement, resume, train
from vsmm.learner.first_visits import FirstVisits

STATIC_ACTION = 4


def describe_noisy_rooms(rng, rooms):
    images = np.random.default_rng(0).integers(200, size=(40, 4, 4, 3), dtype=np.uint8).repeat(9, 1).repeat(9, 2)
    return compute_descriptors(make_frames(images[rooms] + rng.integers(40, size=images[rooms].shape, dtype=np.uint8)))


def test_noisy_images_of_a_room_share_a_cell_that_counts_their_visits_across_a_restart():
    rng, table, rooms = np.random.default_rng(1), CellTable(100), np.arange(200) % 20
    assert (table.assign_cells(1, describe_noisy_rooms(rng, rooms)).ids == EMPTY).all()
    first = table.assign_cells(2, describe_noisy_rooms(rng, rooms))
    second = CellTable(100, table.snapshot()).assign_cells(3, describe_noisy_rooms(rng, rooms))
    assert len(set(first.ids) - {EMPTY}) == 20 and (first.ids == first.ids[rooms]).all()
    assert (second.ids == first.ids).all() and (first.visits == 10).all() and (second.visits == 20).all()


def test_the_table_is_bounded():
    rng, table = np.random.default_rng(1), CellTable(8)
    for batch in range(1, 4):
        table.assign_cells(batch, describe_noisy_rooms(rng, np.arange(40)))
    assert len(table.snapshot()["id"]) == 8


def make_maze_config(monkeypatch, method, grain, batch_count):
    monkeypatch.syspath_prepend(ROOT / "studies")
    return make_small_config(
        task={"name": "static_maze:StaticMaze-v0", "options": {"grain": grain}},
        agent={"method": method},
        ppo={"epochs": 1},
        run={"steps": 512 * batch_count},
    )


@pytest.mark.parametrize(("method", "grain"), [("recall", 1), ("gru", 3), ("gru", 12)])
def test_moving_earns_a_bonus_and_static_does_not(tmp_path, monkeypatch, method, grain):
    steps, compute_bonuses = [], FirstVisits.compute_bonuses

    def record_bonuses(visits, batch, *arguments):
        steps.append(np.stack([batch.actions[..., 0], bonuses := compute_bonuses(visits, batch, *arguments)]))
        return bonuses

    monkeypatch.setattr(FirstVisits, "compute_bonuses", record_bonuses)
    train(make_maze_config(monkeypatch, method, grain, 6), tmp_path / "run", Placement(serial=True))
    actions, bonuses = np.concatenate(steps, axis=2)
    is_static = actions == STATIC_ACTION
    assert (bonuses[~is_static] > 0).sum() > 3 * len(bonuses) and abs(bonuses.mean()) < 1e-9
    assert ((bonuses > 0) & is_static).sum(1).max() <= 1  # as one more room would


def test_the_critic_service_assigns_the_cells_and_they_survive_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "studies"))
    run = RunDir(train(make_maze_config(monkeypatch, "recall", 1, 2), tmp_path / "run").run_dir)
    resume(run.path, 3 * 512, Placement(serial=True))
    shares = [line["cell_share"] for line in run.read_metrics()]
    assert shares[0] == 0 and min(shares[1:]) > 0.4
