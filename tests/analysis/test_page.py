import re
import shutil
import subprocess
import threading
from typing import ClassVar
from urllib.request import urlopen

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support import (
    ROOT,
    SMALL_BATCH,
    TIMEOUT_SECONDS,
    VSMM,
    edit_config,
    find_executable,
    find_free_port,
    make_small_config,
    train_serially,
    wait_until,
    write_small_config,
    write_status,
)

from vsmm.analysis.episode import record_episode
from vsmm.analysis.images import encode_png
from vsmm.analysis.interventions import Explainer
from vsmm.analysis.replays import replay
from vsmm.analysis.report import write_report
from vsmm.analysis.saved import SavedRun
from vsmm.analysis.watch import watching
from vsmm.analysis.watch.assets import render_standalone_page
from vsmm.analysis.watch.player_data import PlayerEpisode
from vsmm.common.errors import RunError
from vsmm.common.store.run_dir import RunDir

MARKUP = "<img src=x onerror=alert(1)><!--<script>&amp;\"'"
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # Chromium makes background DNS lookups; this rule restricts it to loopback.
        local_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(
            executable_path=find_executable("chromium", "chromium-browser"), args=[local_only]
        )


@pytest.fixture
def page(browser, monkeypatch):
    """Reduced motion disables autoplay. A script error or an external request fails the test."""
    monkeypatch.setattr("vsmm.analysis.watch.memory_summary.EPISODE_COUNT", 12)
    page, page_errors = (
        browser.new_page(viewport={"width": 1360, "height": 900}, reduced_motion="reduce", has_touch=True),
        [],
    )
    page.set_default_timeout(1000 * TIMEOUT_SECONDS)
    page.on("pageerror", lambda error: page_errors.append(error))
    page.on(
        "console",
        lambda message: (
            message.type == "error" and "Failed to load" not in message.text and page_errors.append(message)
        ),
    )
    page.on(
        "request",
        lambda request: request.url.startswith(("http://127.0.0.1:", "data:", "file:")) or page_errors.append(request),
    )
    yield page
    page.close()
    assert not page_errors


def read_lines(page, metric):
    """Return the points of each labelled line of a chart."""
    script = "canvas => Chart.getChart(canvas).data.datasets.filter(line => line.label).map(line => line.data)"
    return page.locator(f"[data-metric={metric}] canvas").evaluate(script)


def read_tooltip(page, metric):
    script = "x => Chart.getChart(x).tooltip.opacity ? Chart.getChart(x).tooltip.body.map(row => row.lines[0]) : []"
    return page.locator(f"[data-metric={metric}] canvas").evaluate(script)


def point_at_chart(page, metric, method="hover"):
    """Points each time, since a card that loads may move the chart away from the pointer."""

    def point_and_read():
        getattr(page.locator(f"[data-metric={metric}] canvas"), method)(position={"x": 100, "y": 80})
        page.wait_for_timeout(100)
        return read_tooltip(page, metric)

    return wait_until(point_and_read)


def assert_player_matches_episode(page, episode):
    frames = list(map(encode_png, episode.frames))
    for time, step in enumerate(episode.steps):
        page.get_by_label("Step", exact=True).fill(str(time + 1))
        expect(page.locator(".sees img")).to_have_attribute("src", frames[step.frame])
        slot_images = page.locator(".remembers .slot").evaluate_all(
            "slots => slots.map(slot => slot.querySelector('img')?.src ?? null)"
        )
        assert slot_images == [
            None if source_step is None else frames[episode.steps[source_step].frame] for source_step in step.slots
        ]
        assert page.locator(".decision").inner_text().strip() == ("push" if step.pushed else "skip")
        actual = float(page.locator(".readings .push dd").inner_text().rstrip("%"))
        assert actual == pytest.approx(100 * step.push_probability, abs=0.051)
        actual = float(page.locator(".readings .novelty dd").inner_text())
        assert actual == pytest.approx(episode.novelty[step.frame], rel=1e-3)


def test_the_player_shows_each_step_of_the_episode(page, solved):
    with watching([solved], 0) as url:
        page.goto(url)
        assert_player_matches_episode(page, record_episode(SavedRun(solved)))
        expect(page.locator("#held .last li").nth(1)).to_contain_text("%")

        page.get_by_label("Variant").select_option("longer")
        expect(page.locator(".readings")).to_contain_text("1 of 7")
        page.get_by_text("Another episode").click()
        expect(page.locator("#episode-title")).to_contain_text("seed 1")
        page.locator(".tracks").click()  # at its centre
        expect(page.locator(".readings")).to_contain_text("4 of 7")
        page.get_by_role("button", name="Play").click()
        expect(page.locator(".outcome")).to_be_visible()


def test_the_player_shows_what_is_read_and_what_is_dropped(page, recall):
    episode = record_episode(SavedRun(recall))
    frames = list(map(encode_png, episode.frames))
    with watching([recall], 0) as url:
        page.goto(url)
        for time, step in enumerate(episode.steps):
            page.get_by_label("Step", exact=True).fill(str(time + 1))
            expect(page.locator(".sees img")).to_have_attribute("src", frames[step.frame])
            for source_step, weight in step.reads:
                cell = page.locator(".remembers .slot.read", has_text=f"step {source_step + 1}")
                expect(cell.locator("img")).to_have_attribute("src", frames[episode.steps[source_step].frame])
                expect(cell).to_contain_text(f"attention {int(100 * weight + 0.5)}%")
            assert page.locator(".held .stay").count() == page.locator(".held .push").count() == min(time, 4)
            assert page.locator(".drops dd").all_inner_texts() == ([f"step {step.dropped + 1}"] if time >= 4 else [])
        expect(page.locator("#held")).to_contain_text("No decision clearly depends on the past")
        expect(page.locator(".verdict")).to_contain_text("does not clearly change")
        assert page.locator("#held img").count() == 0


def test_the_player_and_the_card_show_what_causes_a_decision(page, solved):
    with watching([solved], 0) as url:
        page.goto(url)
        page.get_by_label("Step", exact=True).fill("4")
        expect(page.locator(".verdict")).to_contain_text("Caused by step 1")
        expect(page.locator(".remembers .slot.causal")).to_contain_text(re.compile("effect ([5-9].|100)%"))
        expect(page.locator("#held .steps li").first).to_contain_text("step 1")
        expect(page.locator("#held .causal img").nth(1)).to_be_visible()  # the two cues


def test_runs_of_all_methods_are_overlaid_and_fit_a_mobile_viewport(page, solved, lstm, stripes):
    with watching([solved, lstm, stripes], 0) as url:
        page.goto(url)
        assert (len(read_lines(page, "mean_return")), len(read_lines(page, "success_rate"))) == (3, 2)
        assert point_at_chart(page, "mean_return")[2].startswith("stripes")
        expect(page.locator("[data-metric=slot_age] .key")).to_have_text(["slot 0", "slot 1", "slot 2"])
        for tab in page.locator("#tabs button").all():
            tab.click()
            assert all(
                read_lines(page, figure.get_attribute("data-metric")) for figure in page.locator("#charts figure").all()
            )
            assert page.evaluate("Object.keys(Chart.instances).length") <= page.locator("canvas").count()

        page.locator("#runs button").nth(1).click()
        expect(page.locator(".remembers")).to_contain_text("no slots")
        expect(page.locator("#held")).to_contain_text("with the memory")
        assert page.locator(".readings :is(.push, .novelty)").count() == 0

        page.locator("#runs button").nth(2).click()
        page.set_viewport_size({"width": 360, "height": 700})
        assert_player_matches_episode(page, record_episode(SavedRun(stripes)))
        wait_until(lambda: page.evaluate("document.documentElement.scrollWidth") <= 360)


def test_names_are_html_escaped(page, solved, tmp_path):
    run = RunDir(shutil.copytree(solved, tmp_path / (MARKUP * 4)))
    edit_config(run.path, eval={"variants": {MARKUP: {}}})
    actor = {"name": MARKUP, "state": "lost", "reason": "", "segments": 1, "resident_bytes": 1}
    write_status(run.path, run.read_status() | {"actors": [actor]})
    page.set_viewport_size({"width": 360, "height": 700})
    with watching([run.path], 0) as url:
        page.goto(url)
        for selector in ("#runs", "#variant", "#actors", "#legend"):
            expect(page.locator(selector)).to_contain_text(MARKUP)
        assert page.locator("img:not([src^='data:'])").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_the_page_follows_a_rollback_and_detects_a_disconnected_server(page, copy_of_solved):
    file = RunDir(copy_of_solved).metrics_file
    with watching([copy_of_solved], 0) as url:
        page.goto(url)
        assert len(read_lines(page, "mean_return")[0]) > 2
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:2]))
        wait_until(lambda: len(read_lines(page, "mean_return")[0]) == 2)
    expect(page.locator("#notice")).to_contain_text("No answer")


def test_the_page_updates_during_a_live_run(page, tmp_path):
    run, config = RunDir(tmp_path / "run"), write_small_config(tmp_path, run={"steps": 10**9})
    with subprocess.Popen([*VSMM, "train", config, "--run-dir", run.path], stderr=subprocess.PIPE, text=True) as train:
        try:
            assert any(f"vsmm watch {run.path}" in line for line in train.stderr)
            with watching([run.path], 0) as url:
                page.goto(url)
                expect(page.locator("#runs .state")).to_have_text("running")
                expect(page.locator(".actor .state")).to_have_text("working")
                lines = read_lines(page, "mean_return")
                wait_until(lambda: read_lines(page, "mean_return") != lines)
                trained_pattern = re.compile("after [1-9][0-9,]* steps")
                for card in ("#episode-title", "#held"):
                    expect(page.locator(card)).to_contain_text(trained_pattern)
                page.get_by_label("Step", exact=True).fill(
                    "2"
                )  # the displayed episode stays until a newer one is requested
                title = page.locator("#episode-title").inner_text()
                page.get_by_role("button", name="Show step").wait_for()
                assert page.locator("#episode-title").inner_text() == title
                for card in ("#episode-age", "#memory-age"):
                    expect(page.locator(card)).to_contain_text("Stale: the run is at step")
                page.get_by_role("button", name="Show step").click()
                expect(page.locator("#episode-title")).not_to_have_text(title)
                train.terminate()
                expect(page.locator("#runs .state")).to_have_text("stopped")
        finally:
            train.terminate()
            train.communicate()


def test_the_html_replay_needs_no_other_file(page, stripes, solved, tmp_path):
    player, title = PlayerEpisode(SavedRun(stripes), 0), f"</script>{MARKUP}/*{{dom.js}}*/"
    (file := tmp_path / "episode.html").write_bytes(render_standalone_page(player.to_json() | {"title": title}))
    page.goto(file.as_uri())
    expect(page.locator("#title")).to_have_text(title)
    assert_player_matches_episode(page, player.episode)
    assert page.locator(".sees img").evaluate("image => [image.naturalHeight, image.naturalWidth]") == [20, 60]
    replay(solved, file)
    page.reload()
    page.get_by_label("Step", exact=True).fill("4")
    expect(page.locator(".verdict")).to_contain_text("Caused by step 1")


def train_run(path, batches=3, **sections):
    return train_serially(path, make_small_config(run={"steps": batches * SMALL_BATCH}, **sections)).run_dir


def test_a_tooltip_shows_only_measured_values_with_their_steps_on_hover_and_tap(page, solved, tmp_path):
    short_run = train_run(tmp_path / "once", 4, eval={"every": 10**6})
    with watching([solved, short_run], 0) as url:
        page.goto(url)
        expect(page.locator("#legend span")).to_have_text(["solved", "once"])
        for method, metric, row_count in (("hover", "eval_success_rate", 3), ("tap", "mean_step_reward", 2)):
            rows = point_at_chart(page, metric, method)
            assert len(rows) == row_count
            for row in rows:
                name, variant, value, step = re.fullmatch(r"(\w+)(?:, (\w+))?: (.+) at step (.+)", row).groups()
                lines = RunDir(solved if name == "solved" else short_run).read_metrics()
                (expected,) = (line[metric] for line in lines if f"{line['step']:,}" == step)
                assert float(value) == (expected[variant] if variant else expected)
            expect(page.locator("#legend")).to_be_in_viewport()


@pytest.mark.parametrize(("agent", "width"), [({"method": "stack", "capacity": 32}, 1360), ({"method": "recall"}, 360)])
def test_any_of_many_slots_can_be_followed_and_enlarged(page, tmp_path, agent, width):
    run = train_run(tmp_path / "run", 1, task={"options": {"length": 40, "rate": 1.0}}, agent=agent)
    episode = record_episode(SavedRun(run))
    frames, slot_list = list(map(encode_png, episode.frames)), page.locator(".slots.all")
    page.set_viewport_size({"width": width, "height": 800})
    with watching([run], 0) as url:
        page.goto(url)
        page.get_by_label("Step", exact=True).fill("38")
        if agent["method"] == "recall":
            page.get_by_text("All 128 slots").click()
        else:
            expect(page.locator(".timeline")).to_contain_text("4 of 32 slots are drawn")
        slot_list.locator(".slot").nth(30).click()
        scroll_top = slot_list.evaluate("list => list.scrollTop")
        assert scroll_top > 0
        for time in (38, 39):
            page.get_by_label("Step", exact=True).fill(str(time + 1))
            source_step, enlarged_slot = episode.steps[time].slots[30], page.locator(".remembers .slot")
            expect(enlarged_slot.locator("img")).to_have_attribute("src", frames[episode.steps[source_step].frame])
            expect(enlarged_slot).to_contain_text(f"slot 30step {source_step + 1}")
        assert slot_list.evaluate("list => list.scrollTop") == scroll_top
        assert enlarged_slot.bounding_box()["width"] == pytest.approx(
            page.locator(".sees img").bounding_box()["width"], abs=1
        )
        expect(page.locator(".labels")).to_contain_text("slot 30")
        assert page.locator("figcaption").evaluate_all("all => all.every(node => node.scrollWidth <= node.clientWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_another_run_on_the_same_port_or_path_leaves_no_stale_content(page, lstm, tmp_path):
    port, path = find_free_port(), train_run(tmp_path / "run")
    with watching([lstm], port) as url:
        page.goto(url)
        expect(page.locator("#episode-title")).to_contain_text("lstm")
    with watching([path], port) as url:
        expect(page.locator("#notice")).to_contain_text("token is missing or wrong")
        page.goto(url)
        for selector, text in (
            ("#runs", "run"),
            ("#legend", "run"),
            ("#episode-title", "guided"),
            ("#held", "episodes"),
        ):
            expect(page.locator(selector)).to_contain_text(text)
        expect(page.locator("#held .last")).to_be_visible()
        train_run(tmp_path / "next", agent={"method": "recall"})  # its checkpoint has the same name
        shutil.rmtree(path)
        (tmp_path / "next").rename(path)
        expect(page.locator("#episode-title")).to_contain_text("recall")
        expect(page.locator("#held .last")).to_have_count(0)


def test_an_episode_request_is_not_blocked_by_the_episodes_of_the_memory_card(page, solved, monkeypatch):
    has_started, stop_event = threading.Event(), threading.Event()

    def play_until_stopped(*arguments):
        has_started.set()
        while not stop_event.is_set():
            explainer = Explainer(*arguments)
        return explainer

    monkeypatch.setattr("vsmm.analysis.interventions.Explainer", play_until_stopped)
    with watching([solved], 0) as url:
        try:
            page.goto(url)
            wait_until(lambda: page.title() and has_started.is_set())
            page.get_by_text("Another episode").click()
            expect(page.locator("#episode-title")).to_contain_text("seed 1")
        finally:
            stop_event.set()
        expect(page.locator("#held .last")).to_be_visible()


def test_a_reload_keeps_the_run_and_the_seed_and_actions_have_their_names(page, lstm, tmp_path):
    maze = train_run(tmp_path / "maze", 1, task={"name": "memory"}, eval={"max_length": 20})
    episode = record_episode(SavedRun(maze), seed=17)
    with watching([lstm, maze], 0) as url:
        page.goto(url)
        page.get_by_role("button", name="maze").click()
        page.get_by_label("seed").fill("17")
        page.get_by_label("seed").press("Enter")
        page.reload()
        expect(page.locator("#episode-title")).to_have_text(f"{episode.title} · seed 17")
        expect(page.locator(".action dd")).to_have_text(["left", "right", "forward"][episode.steps[0].action[0]])
        page.goto(f"{url}#run=lstm&seed=3")  # which loads no new page
        expect(page.locator("#episode-title")).to_contain_text(re.compile("lstm.*seed 3"))


class Slider(gym.Env):
    """Its action is bounded by ±0.1, and its rendering's brightness is the step."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (3,)), gym.spaces.Box(-0.1, 0.1, (2,))
    metadata: ClassVar = {"render_modes": ["rgb_array"]}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0, 0, 7]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time / 2, action[1], 7]), self.time / 4, self.time == 90, False, {}

    def render(self):
        return np.full((200, 200, 3), 2 * self.time, np.uint8)


@pytest.fixture(scope="module")
def slider(tmp_path_factory):
    gym.register("Slider-v0", Slider)
    agent = {"method": "recall", "initial_deviation": 2}
    return train_run(tmp_path_factory.mktemp("slider") / "slider", 1, task={"name": "Slider-v0"}, agent=agent)


def test_a_robot_has_its_rendering_labelled_traces_rewards_and_the_actions_that_it_got(page, slider):
    episode = record_episode(SavedRun(slider))
    assert np.abs([step.action for step in episode.steps]).max() == pytest.approx(0.1)
    with watching([slider], 0) as url:
        page.goto(url)
        page.get_by_label("Step", exact=True).fill("11")
        expect(page.locator(".sees h3")).to_have_text("Environment at step 11")
        image = Image.open(urlopen(page.locator(".sees img").get_attribute("src")))
        assert image.getpixel((9, 9)) == pytest.approx((20, 20, 20), abs=2)
        readouts = {
            label.locator("span").text_content(): label.locator("b")
            for label in page.locator(".labels div:has(b)").all()
        }
        assert list(readouts)[-5:] == ["reward", "observation[0]", "observation[1]", "action[0]", "action[1]"]
        expected = [2.75, 5, episode.steps[9].action[1], *episode.steps[10].action]
        assert [float(readout.text_content()) for readout in readouts.values()][-5:] == pytest.approx(
            expected, rel=1e-3
        )


def test_the_overview_has_a_curve_before_any_episode_has_ended(page, slider):
    with watching([slider], 0) as url:
        page.goto(url)
        assert read_lines(page, "mean_step_reward") and page.locator("#no-charts").is_hidden()


@pytest.mark.parametrize("width", [1360, 360])
def test_a_drag_reaches_the_end_nothing_moves_and_the_thumbnail_is_the_steps(page, slider, width):
    page.set_viewport_size({"width": width, "height": 1200})
    with watching([slider], 0) as url:
        page.goto(url)
        page.locator(".tracks").scroll_into_view_if_needed()
        box = page.locator(".tracks").bounding_box()
        page.mouse.move(box["x"] + 1, box["y"] + 10)
        page.mouse.down()
        for time in (0, 3, 17, 52, 89):
            page.mouse.move(
                box["x"] + box["width"] * (time + 0.5) / 90, box["y"] + 10 - time
            )  # which leaves the timeline
            expect(page.locator(".readings")).to_contain_text(f"{time + 1} of 90")
            assert page.locator(".tracks").bounding_box() == box
            assert page.locator(".thumbnail").get_attribute("src") == page.locator(".sees img").get_attribute("src")


def test_the_focus_survives_a_change_of_run_tab_and_episode(page, solved, lstm):
    with watching([solved, lstm], 0) as url:
        page.goto(url)
        for button in (page.get_by_role("button", name="lstm"), page.get_by_role("button", name="PPO")):
            button.press("Enter")
            expect(button).to_have_attribute("aria-pressed", "true")
            expect(page.locator("#episode-title")).to_contain_text("lstm")
            expect(button).to_be_focused()
        (scrubber := page.get_by_label("Step", exact=True)).focus()
        page.evaluate("location.hash = 'run=solved&seed=5'")
        expect(page.locator("#episode-title")).to_contain_text(re.compile("guided.*seed 5"))
        expect(scrubber).to_be_focused()


def test_every_card_recovers_from_a_dropped_connection(page, solved):
    with watching([solved], 0) as url:
        page.route("**/api/runs/0/**", lambda route: route.abort())
        page.goto(url)
        for selector in ("#notice", "#player", "#held"):
            expect(page.locator(selector)).to_contain_text("No answer")
        page.unroute("**/api/runs/0/**")
        expect(page.locator(".verdict")).to_contain_text("does not clearly change")
        expect(page.locator("#held .last")).to_be_visible()
        expect(page.locator("#notice")).to_be_hidden()


def test_a_failed_run_gives_its_reason(page, tmp_path):
    with pytest.raises(RunError):
        train_run(tmp_path / "run", ppo={"value_weight": 1e39})
    with watching([tmp_path / "run"], 0) as url:
        page.goto(url)
        expect(page.locator("#notice")).to_contain_text("The loss is not finite")


@pytest.mark.parametrize("name", ["baselines", "thesis"])
def test_report_tables_fit_a_1280_pixel_viewport(page, tmp_path, name, monkeypatch):
    monkeypatch.setattr("vsmm.analysis.report.CurvePlotter.draw", lambda *arguments, **keywords: b"")  # for speed
    page.set_viewport_size({"width": 1280, "height": 720})
    page.goto(write_report(shutil.copytree(ROOT / "studies/results" / name, tmp_path / name))[0].as_uri())
    assert page.locator("table").evaluate_all(
        "all => all.length && all.every(node => node.scrollWidth <= node.clientWidth)"
    )
