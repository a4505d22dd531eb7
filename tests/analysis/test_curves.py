import json

import numpy as np

from vsmm.analysis.curves import MAX_POINTS, Curves


def format_lines(steps, **metrics):
    return "".join(json.dumps({"step": step} | metrics) + "\n" for step in steps)


def read_points(curves, key, label=None):
    curves.read_new_lines()
    return next((curve["points"] for curve in curves.to_json() if (curve["key"], curve["label"]) == (key, label)), [])


def test_a_long_run_is_downsampled_but_keeps_its_spike_and_its_sparse_metrics(tmp_path):
    spike = format_lines([7777], kl=9.0, eval_mean_return={"task": 0.5})
    (path := tmp_path / "metrics.jsonl").write_text(
        format_lines(range(7777), kl=1.0) + spike + format_lines(range(7778, 20_000), kl=1.0)
    )
    curves = Curves(path)
    steps, means, lows, highs, *_ = np.array(read_points(curves, "kl")).T
    assert MAX_POINTS / 2 <= len(steps) <= MAX_POINTS and (np.diff(steps) > 0).all() and steps[-1] > 19_900
    assert (lows.min(), highs.max(), np.median(means)) == (1, 9, 1)
    assert abs(steps[highs.argmax()] - 7777) < 100
    assert read_points(curves, "eval_mean_return", "task") == [[7777, 0.5, 0.5, 0.5, 7777, 0.5]]


def test_a_partial_line_is_read_only_once_it_is_complete(tmp_path):
    curves, text = Curves(path := tmp_path / "metrics.jsonl"), format_lines([1, 2], kl=0.5)
    assert read_points(curves, "kl") == []
    path.write_text(text[:-5])
    assert len(read_points(curves, "kl")) == 1
    path.write_text(text)
    assert len(read_points(curves, "kl")) == 2


def test_a_rollback_is_detected_even_if_the_file_has_grown_again(tmp_path):
    curves = Curves(path := tmp_path / "metrics.jsonl")
    for values in ([1, 2, 2], [1, 3, 3, 3], [1]):
        path.write_text("".join(format_lines([step], kl=value) for step, value in enumerate(values)))
        revision = curves.revision
        assert [point[1] for point in read_points(curves, "kl")] == values
        assert curves.revision > revision


def test_corrupt_lines_and_unknown_metrics_are_skipped(tmp_path):
    corrupt_lines = (
        "\0\0\n[]\n" + format_lines([2], kl="high") + format_lines([3], kl=float("nan")) + format_lines([4], slot_age=3)
    )
    (path := tmp_path / "metrics.jsonl").write_text(
        format_lines([1], kl=1) + corrupt_lines + format_lines([5], kl=2, from_the_future=1)
    )
    assert [point[:2] for point in read_points(Curves(path), "kl")] == [[1, 1], [5, 2]]


def test_a_large_file_is_sampled_evenly_with_every_evaluation_and_its_last_line(tmp_path, monkeypatch):
    monkeypatch.setattr("vsmm.analysis.curves.READ_BYTES", 50_000)
    monkeypatch.setattr("vsmm.common.store.metrics_file.CHUNK_BYTES", 100_000)
    evaluations = {step: {"eval_mean_return": {"task": step}} for step in range(7, 50_000, 499)}
    text = "".join(format_lines([step], kl=step, **evaluations.get(step, {})) for step in range(50_000))
    (path := tmp_path / "metrics.jsonl").write_text(text)
    curves = Curves(path)
    steps, means, *_ = np.array(read_points(curves, "kl")).T
    assert np.diff([0, *steps, 50_000]).max() < 300 and np.allclose(steps, means, atol=1)
    assert [point[0] for point in read_points(curves, "eval_mean_return", "task")] == list(evaluations)
    assert curves.latest == {"step": 49_999, "kl": 49_999}
