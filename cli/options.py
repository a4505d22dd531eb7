"""Arguments shared by several commands, and their conversion to settings."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..common.config.methods import METHODS
from ..common.config.parsing import nest_value, parse_assignments, parse_value

Run = Annotated[Path, Argument(metavar="RUN", help="A run directory.", show_default=False)]
Agent = Annotated[
    Path, Argument(metavar="RUN", help="A run directory, or a .safetensors from `vsmm export`.", show_default=False)
]
OtherTask = Annotated[
    str | None, Option("--task", help="Another task with the same spaces, or the label of one in the run's mixture.")
]
ConfigFile = Annotated[
    Path | None, Argument(metavar="[CONFIG.toml]", help="Settings; flags override them.", show_default=False)
]
Task = Annotated[
    str | None,
    Option(help="memory (the default), mortar, distractor, noisy, clutter, a Gymnasium id, module:Id or envpool:Id."),
]
TaskOptions = Annotated[
    list[str] | None, Option("--option", metavar="KEY=VALUE", help="An option of the task. Repeatable.")
]
Wrappers = Annotated[
    list[str] | None,
    Option("--wrapper", metavar="module:Name", help="A Gymnasium wrapper, also as Name(key=value). Repeatable."),
]
Vector = Annotated[bool, Option("--vector", help="Step the id's vector entry point, as one batch per actor.")]
InitFrom = Annotated[
    str | None,
    Option(
        metavar="RUN", help="Start from this run or exported agent, with its agent's settings and by default its task."
    ),
]
InitCheckpoint = Annotated[
    str | None, Option("--checkpoint", metavar="latest|best|STEP", help="The checkpoint of --init-from.")
]
Method = Annotated[str | None, Option(help=f"{', '.join(METHODS)}, or your own module:Class. Default: recall.")]
Capacity = Annotated[str | None, Option(metavar="C", help="Slots in the memory.")]
Seed = Annotated[str | None, Option(metavar="N", help="Seeds the weights, the environments and the sampling.")]
Steps = Annotated[str | None, Option(metavar="N", help="Total environment steps, such as 2e6.")]
StopAt = Annotated[str | None, Option(metavar="RATE", help="Stop once 300 training episodes reach this success rate.")]
StopAtReturn = Annotated[
    str | None, Option(metavar="R", help="Stop once at least 100 training episodes reach this mean return.")
]
Actors = Annotated[str | None, Option(metavar="N", help="Actors to start. Default: about one per core.")]
Device = Annotated[str | None, Option(metavar="D", help="auto (the default), cpu, cuda or cuda:N.")]
Redis = Annotated[str | None, Option(metavar="URL", envvar="VSMM_REDIS", help="Store visit counts in this Redis.")]
RunDirectory = Annotated[
    Path | None, Option(metavar="DIR", help="The run directory. Default: a new directory under runs/.")
]
Sets = Annotated[list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="Any setting. Repeatable.")]
Listen = Annotated[str | None, Option(metavar="tcp://HOST:PORT", help="Accept remote actors here. Needs --key-file.")]
KeyFile = Annotated[Path | None, Option(metavar="FILE", help="From `vsmm keygen`.")]
MetricsPort = Annotated[
    int,
    Option(
        metavar="N", min=0, max=65534, help="Prometheus metrics: the learner's on this port, the critic's on the next."
    ),
]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run the actors on this Ray cluster: its head's HOST:PORT, or auto.")
]
Jobs = Annotated[int | None, Option(metavar="N", min=1, help="Concurrent runs. Default: as many as fit.")]
RetryFailed = Annotated[bool, Option("--retry-failed", help="Continue failed runs from their checkpoints.")]
Shard = Annotated[
    str | None, Option(metavar="I/N", help="Execute every N-th run, as the I-th of N jobs that share --out.")
]
StudyRay = Annotated[
    str | None, Option(metavar="ADDRESS", help="Execute the runs on this Ray cluster: its head's HOST:PORT, or auto.")
]
Serial = Annotated[bool, Option("--serial", help="Run everything in this one process, for a debugger.")]
Episodes = Annotated[int, Option(metavar="N", help="Episodes to play.")]
EvalSeed = Annotated[int, Option(metavar="N", help="Seeds the episodes, which are disjoint from training's.")]
Checkpoint = Annotated[
    str,
    Option(metavar="latest|best|STEP", help="best: the one with the highest score in an evaluation during training."),
]
Greedy = Annotated[bool, Option("--greedy", help="Take the likeliest action instead of sampling.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]

FLAG_SETTINGS = {
    "task": "task.name",
    "method": "agent.method",
    "capacity": "agent.capacity",
    "seed": "run.seed",
    "steps": "run.steps",
    "stop_at": "run.stop_at",
    "stop_at_return": "run.stop_at_return",
    "init_checkpoint": "run.init_checkpoint",
    "actors": "run.actors",
    "device": "run.device",
    "init_from": "run.init_from",
    "wrappers": "task.wrappers",
    "vector": "task.vector",
}
UNPARSED_FLAGS = ("task", "method", "device", "init_from", "wrappers", "vector")


def collect_setting_layers(
    config_file: Path | None, options: list[str] | None, assignments: list[str] | None, **flags: Any
) -> list[Any]:
    """Return the user's setting layers in ascending order of precedence."""
    layers: list[Any] = [
        config_file or {},
        parse_assignments(assignments or []),
        {"task": {"options": parse_assignments(options or [])}},
    ]
    for flag, text in flags.items():
        if text is not None:
            layers.append(nest_value(FLAG_SETTINGS[flag], text if flag in UNPARSED_FLAGS else parse_value(text)))
    return layers
