"""`vsmm keygen`, `learner`, `critic` and `actor`: a run distributed over machines or containers."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from . import options as o
from .output import configure_logging, exit_on_interruption
from .training import train_and_report

ADDRESS = "tcp://HOST:PORT"
ServiceKey = Annotated[Path, Option(metavar="FILE", help="From `vsmm keygen FILE`.")]
MetricsPort = Annotated[
    int | None, Option(metavar="N", min=1, max=65535, help="Serve Prometheus metrics on this port of --listen's host.")
]


def keygen(file: Annotated[Path, Argument(metavar="FILE", show_default=False)]) -> None:
    """Write new keys: FILE for the learner and the critic, and FILE.actor for actors."""
    from ..common.wire.keys import write_keys

    actor_file = write_keys(file)
    print(f"Wrote {file} for the learner and the critic, and {actor_file} for actors.")


def learner(
    key_file: ServiceKey,
    config: o.ConfigFile = None,
    listen: Annotated[str, Option(metavar=ADDRESS, help="Where actors connect.")] = "tcp://127.0.0.1:5555",
    critic: Annotated[
        str | None, Option(metavar=ADDRESS, help="The critic's address, for a method with novelty.")
    ] = None,
    task: o.Task = None,
    option: o.TaskOptions = None,
    wrapper: o.Wrappers = None,
    vector: o.Vector = False,
    method: o.Method = None,
    init_from: o.InitFrom = None,
    init_checkpoint: o.InitCheckpoint = None,
    capacity: o.Capacity = None,
    seed: o.Seed = None,
    steps: o.Steps = None,
    stop_at: o.StopAt = None,
    stop_at_return: o.StopAtReturn = None,
    device: o.Device = None,
    run_dir: o.RunDirectory = None,
    sets: o.Sets = None,
    metrics_port: MetricsPort = None,
    linger: Annotated[
        int, Option(metavar="SECONDS", min=1, help="Wait this long after the run ends, to notify late services.")
    ] = 30,
) -> None:
    """Run the learner service. If --run-dir contains the same run, resume it."""
    from ..launch import services

    configure_logging(with_times=True)
    flags = {"task": task, "method": method, "capacity": capacity, "seed": seed, "steps": steps, "stop_at": stop_at}
    layers = o.collect_setting_layers(
        config,
        option,
        sets,
        device=device,
        init_from=init_from,
        init_checkpoint=init_checkpoint,
        stop_at_return=stop_at_return,
        wrappers=wrapper or None,
        vector=vector or None,
        **flags,
    )
    full_config = services.configure_learner(layers, run_dir)
    train_and_report(lambda: services.run_learner(full_config, run_dir, listen, critic, key_file, metrics_port, linger))


def critic(
    key_file: ServiceKey,
    listen: Annotated[str, Option(metavar=ADDRESS, help="Where the learner connects.")] = "tcp://127.0.0.1:5556",
    redis: o.Redis = None,
    device: Annotated[str, Option(metavar="D", help="For the autoencoder: auto, cpu, cuda or cuda:N.")] = "auto",
    metrics_port: MetricsPort = None,
) -> None:
    """Run the critic service until the run is finished."""
    from ..launch import services

    configure_logging(with_times=True)
    with exit_on_interruption():
        services.run_critic(listen, key_file, redis, device, metrics_port)


def actor(
    key_file: Annotated[Path, Option(metavar="FILE.actor", help="From `vsmm keygen FILE`.")],
    learner: Annotated[str, Option(metavar=ADDRESS, help="The learner's address.")] = "tcp://127.0.0.1:5555",
    name: Annotated[str | None, Option(help="In the learner's log. Default: the host's name and process id.")] = None,
    give_up: Annotated[
        int, Option(metavar="SECONDS", min=1, help="Exit once the learner is unreachable for this long.")
    ] = 600,
) -> None:
    """Collect steps for a learner, until its run is finished."""
    from ..launch import services

    configure_logging(with_times=True)
    with exit_on_interruption():
        services.run_actor(learner, key_file, name, give_up)
