"""Every option of a job. Its one name makes its flag, its variable and its key in the file."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from paralleltrain import checks
from paralleltrain.cli import values
from paralleltrain.cli.shortcuts import LOSSES, OPTIMIZERS, SCORES
from paralleltrain.cli.values import CODE, COUNT, DATA, DIR, FILE, NUMBER, SECONDS, SWITCH, Kind
from paralleltrain.config.placement import ENGINES
from paralleltrain.config.settings import CHECKS
from paralleltrain.metrics.functions import NAMED_METRICS
from paralleltrain.profiler.report import SORTED_KEYS
from paralleltrain.wrapper import Builder

_ALL = ("train", "evaluate", "profile", "tune")
_TRAIN = ("train",)
_STEPPING = ("train", "profile", "tune")


class Option(NamedTuple):
    name: str
    kind: Kind
    help: str
    #: Those on which it has an effect. Only they have its flag.
    commands: tuple[str, ...] = _TRAIN
    #: It has no effect without one of these options.
    needs: tuple[str, ...] = ()


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _settings() -> Iterator[Option]:
    scoring = ["workers", "devices", "threads_per_worker", "prefetch_buffer", "channels_last"]
    scoring += ["full_batch", "precision", "seed", "timeout", "max_worker_failures"]
    untuned = ("progress", "report_score_after_averaging")
    commands = dict.fromkeys(scoring, _ALL) | dict.fromkeys(untuned, ("train", "profile"))
    metavars = {"devices": values.ITEM, "precision": "fp32|bf16|fp16|auto"}
    metavars |= {"timeout": "SECONDS", "clip_grad_norm": "X", "ema": "DECAY"}
    # The other methods' own words suit a command as they are.
    helps = {
        "devices": "Such as cuda:0,cuda:1 or cpu. Default: every GPU, else the CPU.",
        "channels_last": "Put the model's 4-D weights in torch.channels_last. Default: no.",
        "precision": "What operators compute in. auto is bf16 where the hardware has it and the "
        "model can gain from it. Default: fp32.",
        "training_mode": "How the replicas stay in step. Default: synchronous, which gives a plain "
        "loop's result; averaging if one of its settings is given.",
        "full_batch": "Split each batch among the workers. Default: in the synchronous mode only.",
        "warm_start": "Before averaging or sharing begins, train N batches as DDP does.",
        "workspace_mode": "Whether buffers are kept between calls. Default: single, which does.",
        "lr_scaling": "Multiply learning rates by 1, by the root of the number of workers, by "
        "that number, or by what the gradients' noise allows. With no mode named, it averages. "
        "Default: none.",
        "ema": "Keep a moving average of the weights, with a decay such as 0.999.",
        "progress": "Show progress on standard error. Default: yes.",
        "seed": "Fixes the initial weights, shuffling and every worker's random draws.",
    }
    for name, check in CHECKS.items():
        about = (getattr(Builder, name).__doc__ or "").partition("\n")[0]
        about = helps.get(name, about.replace("Default: False", "Default: no"))
        kind = values.checked(metavars.get(name) or _metavar(check), check)
        yield Option(name, kind, about, commands.get(name, _STEPPING))


def _metavar(check: Any) -> str:
    if check is checks.flag:
        return SWITCH.metavar
    words = [mode.value for mode in check.args[0]] if check.args else check.keywords.get("options")
    return "|".join(words or "N")


def _of_optimizer(name: str) -> Option:
    about = "For an optimizer given by its name or class. Default: its own."
    return Option(name, values.NOT_NEGATIVE, about, _STEPPING, ("optimizer",))


_LOGS = ("csv_log", "json_lines_log", "tensorboard")
_STOPPING = ("early_stopping",)

# fmt: off
GROUPS: dict[str, list[Option]] = {
    "the job": [
        Option("model", CODE, "f() returns the nn.Module. Required.", _ALL),
        Option("data", DATA,
               "f() returns a DataLoader or other batches; or a folder of minibatches.", _ALL),
        Option("validation", DATA, "Like --data. Scored after each epoch."),
        Option("validate_every_steps", COUNT,
               "Also score it after each N optimizer steps.", needs=("validation",)),
        Option("loss", values.name_or_code(LOSSES),
               f"{', '.join(LOSSES)}; f(output, target); or f() that returns one. "
               "Default: the output's own loss.", _ALL),
        Option("optimizer", values.name_or_code(OPTIMIZERS),
               f"{', '.join(OPTIMIZERS)}; an optimizer's class; or f(model).", _STEPPING),
        *map(_of_optimizer, ("lr", "momentum", "weight_decay")),
        Option("scheduler", CODE, "f(optimizer) returns the scheduler."),
        Option("scheduler_interval", values.choice(["step", "epoch"]),
               "When it steps. Default: step.", needs=("scheduler",)),
        Option("scheduler_monitor", values.NAME,
               "The figure for ReduceLROnPlateau, such as val_accuracy.", needs=("scheduler",)),
        Option("configure", CODE,
               "f(builder) makes the settings that are objects. Options outrank it.", _ALL),
        Option("metrics", values.METRICS,
               f"Any of {', '.join(NAMED_METRICS)}, or CODE as for --loss. train scores its "
               "result by them, on --validation.", ("train", "evaluate")),
        Option("weights", values.PATH_OR_URL,
               "Load these first: safetensors, a state_dict or checkpoints.", _ALL),
        Option("output", values.FILE_OR_URL,
               "For the trained weights: a state_dict if .pt, .pth or .bin, else safetensors."),
        Option("ema_output", values.FILE_OR_URL,
               "The same, for their moving average.", needs=("ema", "configure")),
    ],
    "limits": [
        Option("epochs", COUNT, "Default: 1, or no bound with another limit or early stopping."),
        Option("max_batches", COUNT, "Stop after exactly so many."),
        Option("max_samples", COUNT, "Stop after exactly so many."),
        Option("max_steps", COUNT, "Stop after exactly so many optimizer steps."),
    ],
    "early stopping": [
        Option("early_stopping", values.choice(SCORES, "SCORE"),
               f"Keep the weights of the epoch with the best {', '.join(SCORES)}.",
               needs=("validation",)),
        Option("patience", values.COUNT_OR_ZERO,
               "Stop after so many epochs without an improvement.", needs=_STOPPING),
        Option("min_improvement", values.NOT_NEGATIVE,
               "Only a larger gain counts as one. Default: 0.", needs=("patience",)),
        Option("target_score", NUMBER, "Stop once the score is better.", needs=_STOPPING),
        Option("max_seconds", SECONDS, "Stop once the run has lasted so long.", needs=_STOPPING),
        Option("max_loss", NUMBER,
               "Stop if a batch's training loss is higher, or NaN.", needs=_STOPPING),
        Option("evaluate_every_n_epochs", COUNT,
               "Score only every N-th epoch, from the first. Default: 1.", needs=_STOPPING),
    ],
    "checkpoints": [
        Option("checkpoints", values.DIR_OR_URL,
               "Save here at the end, on Ctrl-C or SIGTERM, and at these marks."),
        Option("checkpoint_every_batches", COUNT,
               "Also save after each N batches.", needs=("checkpoints",)),
        Option("checkpoint_every_steps", COUNT,
               "Also save after each N optimizer steps.", needs=("checkpoints",)),
        Option("checkpoint_every_seconds", SECONDS, "Also save so often.", needs=("checkpoints",)),
        Option("checkpoint_keep", values.COUNT_OR_ALL,
               "How many stay. Default: 5.", needs=("checkpoints",)),
        Option("resume", SWITCH,
               "Go on from the newest, if there is one. The limits are then totals.",
               needs=("checkpoints", "configure")),
    ],
    "the Builder's settings": list(_settings()),
    "other hosts": [
        Option("listen", values.NAME._replace(metavar="HOST:PORT"),
               "Admit `paralleltrain worker` here.", _ALL, ("key_file",)),
        Option("key_file", FILE, "From keygen.", _ALL, ("listen",)),
        Option("min_workers", COUNT,
               "Wait until there are so many in all. Default: 1.", _ALL, ("listen",)),
        Option("cluster", values.choice(ENGINES), "Use the machines of this engine.", _ALL),
    ],
    "logs": [
        Option("csv_log", FILE, "Add a row for each epoch."),
        Option("json_lines_log", FILE, "The same, in JSON Lines."),
        Option("tensorboard", DIR, "The same, for TensorBoard."),
        Option("log_every_batches", COUNT,
               "Also log after each N batches. Default: 100 for TensorBoard, else never.",
               needs=_LOGS),
        Option("log_every_steps", COUNT, "The same in optimizer steps, in its place.", needs=_LOGS),
        Option("report_every_rounds", COUNT, "Write the speed and the loss to standard error."),
    ],
    "profiling": [
        Option("max_batch_num", COUNT,
               "Batches to train, the skipped ones included. Default: 120.", ("profile",)),
        Option("first_batches_to_skip", values.COUNT_OR_ZERO,
               "These train untimed. Default: 20.", ("profile",)),
        Option("operators", SWITCH,
               "Also time each of torch's operators. Default: yes.", ("profile",)),
        Option("sorted_key", values.choice(SORTED_KEYS),
               "The operators' order. Default: total.", ("profile",)),
        Option("trace", FILE, "Also write a Chrome trace.", ("profile",)),
    ],
    "tuning": [
        Option("tune_seconds", SECONDS, "About how long to train in all. Default: 20.", ("tune",)),
    ],
    "messages": [
        Option("json", SWITCH, "Print the result as one line of JSON.", ("train", "evaluate")),
        Option("traceback", SWITCH, "Show an error's traceback.", _ALL),
    ],
}
# fmt: on

OPTIONS = {option.name: option for group in GROUPS.values() for option in group}
