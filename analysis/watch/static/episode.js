// The card that plays one episode of the selected run.
"use strict";

const MAX_STEPS_EXPLAINED_IN_PLAY = 64; // a longer episode plays faster than its causes are measured
const STALE_STEP_RATIO = 1.3; // a playing episode is replaced once the training step exceeds its step by this factor

// A view is {index, id, checkpoint, latest, variant, seed}. `follow` is called with the current view on every poll.
class EpisodeCard {
  constructor() {
    this.player = new Player(byId("player"), {
      onEnd: () => this.isStale() && Boolean(this.load()),
      onMissingCauses: () => this.loadCauses(),
    });
    this.player.showPlaceholder("Playing an episode…");
    byId("newer").addEventListener("click", () => {
      byId("another").focus(); // since this button is about to be hidden
      this.load();
    });
  }

  isStale() {
    return !isDeepEqual(this.requestedView.checkpoint, this.view.checkpoint);
  }

  follow(view) {
    const { requestedView, player } = this, changed = (...keys) => keys.some((key) => requestedView?.[key] !== view[key]);
    this.view = view;
    if (changed("id", "variant")) {
      byId("episode-title").textContent = "Playing an episode…";
      Object.assign(player, { followed: null, isPausedByUser: false });
    }
    const mayReplace = !player.episode || (!player.isPausedByUser && (!player.playing || view.checkpoint?.step > STALE_STEP_RATIO * player.episode.step));
    if (changed("id", "variant", "seed") || (!this.busy && (this.mustRetry || (this.isStale() && mayReplace)))) this.load();
    else this.showAge();
    this.loadCauses();
  }

  showAge() {
    const hidden = this.busy || !this.isStale() || !this.view.checkpoint;
    Object.assign(byId("newer"), { hidden, textContent: hidden ? "" : `Show step ${formatInteger(this.view.checkpoint.step)}` });
    byId("episode-age").textContent = this.busy ? "" : describeAge(this.player.episode?.step, this.view);
  }

  async load() {
    const view = (this.requestedView = this.view);
    this.setBusy(true);
    const episode = await fetchRunData(view, "episode", { variant: view.variant, seed: view.seed });
    if (view !== this.requestedView) return;
    this.mustRetry = episode instanceof ConnectionError;
    byId("episode-title").textContent = episode instanceof Error ? "" : `${episode.title} · seed ${view.seed}`;
    const causesNote = episode.steps?.length > MAX_STEPS_EXPLAINED_IN_PLAY ? "Measuring the causes of a step while the player is paused…" : "Measuring the causes of this step…";
    if (episode instanceof Error) this.player.showPlaceholder(episode.message);
    else this.player.load(Object.assign(episode, { view, causesNote }));
    this.setBusy(false);
    this.loadCauses();
  }

  // One request at a time. After a lost connection the next poll repeats it.
  async loadCauses() {
    const { player } = this, { episode, time } = player;
    if (this.busy || !episode || episode.causes[time] || episode.isLoadingCauses) return;
    if (player.playing && episode.steps.length > MAX_STEPS_EXPLAINED_IN_PLAY) return;
    episode.isLoadingCauses = true;
    const causes = await fetchRunData(episode.view, "causes", { episode: episode.id, step: time });
    episode.isLoadingCauses = causes instanceof Error && !(causes instanceof ConnectionError);
    if (causes instanceof ConnectionError) return;
    if (causes instanceof Error) episode.causesNote = causes.message;
    else Object.assign(episode.causes, causes);
    if (episode === player.episode) player.show(player.time);
  }

  setBusy(busy) {
    this.busy = busy;
    byId("episode").setAttribute("aria-busy", busy);
    this.showAge();
  }
}
