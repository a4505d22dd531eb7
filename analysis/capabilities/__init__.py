"""The scorecard of `vsmm benchmark`: its scores, its page and its figure."""
