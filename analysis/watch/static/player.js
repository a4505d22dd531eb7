// The episode player. Its controls are made once, so they keep the focus from episode to episode.
"use strict";

const MAX_COARSE_SIZE = 40; // pixels

class Player {
  // `onEnd` may return true to say that it will load another episode; otherwise this one plays again.
  // `onMissingCauses` is called whenever the shown step has no entry in the episode's `causes`.
  constructor(root, { onEnd = () => false, onMissingCauses = () => {} } = {}) {
    Object.assign(this, { root, onEnd, onMissingCauses, episode: null, followed: null, isPausedByUser: false });
    this.playing = !matchMedia("(prefers-reduced-motion: reduce)").matches;
    const seek = (time) => {
      this.isPausedByUser = true;
      this.setPlaying(false);
      this.show(time);
    };
    this.stage = new Stage((slot) => this.follow(slot));
    const { labels, tracks, note } = (this.timeline = new Timeline(seek));
    this.button = html("button", { class: "play", click: () => { this.isPausedByUser = this.playing; this.setPlaying(!this.playing); } });
    this.scrubber = html("input", { type: "range", min: 1, "aria-label": "Step", input: () => seek(this.scrubber.value - 1) });
    this.placeholder = html("p", { class: "placeholder" });
    this.content = html("div", { hidden: true },
      this.stage.element, makePanel("timeline", this.button, this.scrubber, labels, tracks, note), this.stage.shelf);
    root.classList.add("player");
    root.append(this.placeholder, this.content);
  }

  showPlaceholder(text) {
    clearTimeout(this.timer);
    this.episode = null;
    this.content.hidden = true;
    Object.assign(this.placeholder, { textContent: text, hidden: false });
  }

  load(episode) {
    this.episode = Object.assign(episode, { causes: {}, causesNote: "The causes of this step have not been measured.", ...episode });
    Object.assign(this.placeholder, { textContent: "", hidden: true });
    this.content.hidden = false;
    this.root.classList.toggle("coarse", episode.side <= MAX_COARSE_SIZE);
    this.scrubber.max = episode.steps.length;
    this.time = 0;
    this.stage.load(episode);
    this.follow(this.followed < episode.steps[0].slots.length ? this.followed : null);
    this.setPlaying(this.playing);
  }

  follow(slot) {
    this.followed = slot;
    this.timeline.load(this.episode, slot);
    this.show(this.time);
  }

  setPlaying(playing) {
    const count = this.episode.steps.length, atEnd = this.time === count - 1;
    this.playing = playing;
    this.button.textContent = playing ? "Pause" : "Play";
    clearTimeout(this.timer);
    if (!playing) return;
    this.timer = setTimeout(() => {
      if (atEnd && this.onEnd()) return;
      this.show(atEnd ? 0 : this.time + 1);
      this.setPlaying(true);
    }, atEnd ? 1800 : Math.min(500, Math.max(40, 15000 / count)));
  }

  show(requestedTime) {
    const time = (this.time = Math.max(0, Math.min(this.episode.steps.length - 1, requestedTime)));
    const view = { time, followed: this.followed, causes: this.episode.causes[time] };
    this.scrubber.value = time + 1;
    this.stage.show(view);
    this.timeline.show(view);
    if (!view.causes) this.onMissingCauses();
  }
}
