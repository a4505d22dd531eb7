import base64
import io
import os
import subprocess
import sys
from ctypes.util import find_library
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image
from support import TIMEOUT_SECONDS, invoke_command, make_small_config, skip_missing_dependency, train_serially

from vsmm.analysis.episode import MAX_SHOWN_STEPS, record_episode
from vsmm.analysis.interventions import Explainer
from vsmm.analysis.replays import replay
from vsmm.analysis.saved import SavedRun
from vsmm.analysis.watch.memory_summary import summarise_memory
from vsmm.common.errors import InputError
from vsmm.envs.builtin.distractor import CUES, draw_frame
from vsmm.rollout.driver import Observer


def test_the_recorded_slots_match_the_agents_slots(stripes):
    run, observed_slots = SavedRun(stripes), []

    class SlotRecorder(Observer):
        def on_decision(self, driver, decision):
            observed_slots.append(
                [None if index < 0 else driver.table[index][0].max() for index in driver.agent.slot_frame_indices[0]]
            )

    for seed in range(5):
        observed_slots.clear()
        episode, played_episodes = record_episode(run, seed), run.play(1, seed, observer=SlotRecorder())
        brightness = [episode.frames[step.frame].max() for step in episode.steps]
        assert brightness == [30 * time for time in range(7)]
        assert [
            [None if time is None else brightness[time] for time in step.slots] for step in episode.steps
        ] == observed_slots
        assert (episode.total_reward, episode.outcome) == (played_episodes.returns[0], "ended")


def test_the_cue_is_rarer_than_the_corridor_and_is_kept(solved):
    episode = record_episode(SavedRun(solved), greedy=True)
    cue, corridor, _, decision = episode.steps
    assert episode.novelty[cue.frame] > episode.novelty[corridor.frame]
    assert (cue.slots, cue.pushed, decision.slots, episode.outcome) == ([None], True, [0], "success")


@pytest.mark.parametrize("ranking_key", ["last", "longest", "causal"])
def test_the_most_frequently_stored_frames_are_the_two_cues(solved, ranking_key):
    first, second = summarise_memory(Explainer(SavedRun(solved), 64))["frames"][ranking_key][:2]
    assert first["share"] >= second["share"] > 0.35
    files = [io.BytesIO(base64.b64decode(frame["image"].split(",")[1])) for frame in (first, second)]
    assert {Image.open(file).tobytes() for file in files} == {draw_frame(cue).tobytes() for cue in CUES}


def test_the_gif_has_one_frame_per_step_with_the_cue_first_observed_and_then_stored(solved, tmp_path):
    (output_file := tmp_path / "episode.gif").write_text("an older replay")
    output = invoke_command("replay", solved, "--out", output_file, "--greedy", "--option", "length=4")
    assert output == f"Wrote {output_file}: 6 steps, success, return 1.\n"
    cue = record_episode(SavedRun(solved), greedy=True).frames[0][3::6, 3::6].astype(int)
    with Image.open(output_file) as gif:
        assert gif.n_frames == 6

        def is_cue_shown(step, left):
            gif.seek(step)
            cells = np.array(gif.convert("RGB").crop((left, 76, left + 252, 328)))[21::42, 21::42]
            return np.abs(cells - cue).max() < 16

        assert is_cue_shown(0, 24) and not is_cue_shown(0, 400)
        assert is_cue_shown(5, 400) and not is_cue_shown(5, 24)


@pytest.mark.parametrize(("name", "steps"), [("lstm", 4), ("stripes", 7)])
def test_other_methods_and_frames_make_a_gif_too(name, steps, request, tmp_path):
    replay(request.getfixturevalue(name), tmp_path / "episode.GIF")
    assert Image.open(tmp_path / "episode.GIF").n_frames == steps


def test_a_non_terminating_episode_is_truncated(stripes, tmp_path):
    episode = replay(stripes, tmp_path / "episode.html", options={"length": -1})
    assert (len(episode.steps), episode.outcome) == (MAX_SHOWN_STEPS, "cut off")


@pytest.mark.parametrize(
    ("output_file", "message"), [("episode.avi", ".gif, .html or .mp4"), ("nowhere/a.gif", "another --out")]
)
def test_a_bad_file_name_is_refused(solved, tmp_path, output_file, message):
    with pytest.raises(InputError, match=message):
        replay(solved, tmp_path / output_file)
    assert not list(tmp_path.iterdir())


def test_rendering_a_robot_leaves_the_process_able_to_import_the_rest_of_torch(tmp_path):
    if not (find_spec("mujoco") and find_library("OSMesa")):
        skip_missing_dependency("mujoco or OSMesa is not installed")
    config = make_small_config(task={"name": "Reacher-v5"}, batch={"envs": 1}, run={"steps": 1}, eval={"max_length": 2})
    script = "import os; from vsmm.analysis.replays import replay; replay('run', 'a.html'); import torch._dynamo"
    train_serially(tmp_path / "run", config)
    environment = {name: value for name, value in os.environ.items() if "DISPLAY" not in name and name != "MUJOCO_GL"}
    command = [sys.executable, "-c", f"{script}; assert 'MUJOCO_GL' not in os.environ"]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=TIMEOUT_SECONDS)
    assert "data:image/jpeg" in (tmp_path / "a.html").read_text()
