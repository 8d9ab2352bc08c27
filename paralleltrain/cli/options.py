"""Every option of a job. Its one name makes its flag, its variable and its key in the file."""

from collections.abc import Iterator
from typing import NamedTuple

from paralleltrain import checks
from paralleltrain.cli import values
from paralleltrain.cli.shortcuts import LOSSES, OPTIMIZERS, SCORES
from paralleltrain.config.placement import ENGINES
from paralleltrain.config.settings import CHECKS
from paralleltrain.metrics.functions import NAMED_METRICS
from paralleltrain.profiler.report import SORTED_KEYS
from paralleltrain.wrapper import Builder

#: The form of an option whose flag may stand alone.
SWITCH = "yes|no"
#: The form of an option that takes several values.
LIST = "LIST"

_ALL = ("train", "evaluate", "profile", "tune")
_TRAIN = ("train",)
_STEPPING = ("train", "profile", "tune")
_BUILDING = ("train", "evaluate", "profile")


class Option(NamedTuple):
    name: str
    read: values.Reader
    form: str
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
    untuned = ("progress", "report_score_after_averaging", "warm_start")
    commands = dict.fromkeys(scoring, _ALL) | dict.fromkeys(untuned, ("train", "profile"))
    forms = {"devices": LIST, "precision": "fp32|bf16|fp16", "timeout": "SECONDS"}
    forms["clip_grad_norm"] = "X"
    # The other methods' own words suit a command as they are.
    helps = {
        "devices": "Such as cuda:0,cuda:1 or cpu. Default: every GPU, else the CPU.",
        "channels_last": "Put the model's 4-D weights in torch.channels_last. Default: no.",
        "training_mode": "How the replicas stay in step. Default: averaging.",
        "warm_start": "Train the first N batches synchronously, as DDP does. Default: 0.",
        "workspace_mode": "Whether buffers are kept between calls. Default: single, which does.",
        "lr_scaling": "Multiply learning rates by 1, by the root of the number of workers, or by "
        "that number. Default: none.",
        "progress": "Show progress on standard error. Default: yes.",
        "seed": "Fixes the initial weights, shuffling and every worker's random draws.",
    }
    for name, check in CHECKS.items():
        form = SWITCH if check is checks.flag else "|".join(values.choices_of(name)) or "N"
        about = (getattr(Builder, name).__doc__ or "").partition("\n")[0]
        about = about.replace("Default: False", "Default: no")
        yield Option(
            name,
            values.setting(name),
            forms.get(name, form),
            helps.get(name, about),
            commands.get(name, _STEPPING),
        )


def _of_optimizer(name: str) -> Option:
    about = "For an optimizer given by its name or class. Default: its own."
    return Option(name, values.number(at_least=0), "X", about, _STEPPING, ("optimizer",))


_SECONDS = values.number(above=0)
_LOGS = ("csv_log", "json_lines_log", "tensorboard")
_STOPPING = ("early_stopping",)

# fmt: off
GROUPS: dict[str, list[Option]] = {
    "the job": [
        Option("model", values.reference, "CODE", "f() returns the nn.Module. Required.", _ALL),
        Option("data", values.data, "CODE|DIR",
               "f() returns a DataLoader or other batches; or a folder of minibatches.", _ALL),
        Option("validation", values.data, "CODE|DIR", "Like --data. Scored after each epoch."),
        Option("loss", values.shortcut(LOSSES), "NAME|CODE",
               f"{', '.join(LOSSES)}; f(output, target); or f() that returns one. "
               "Default: the output's own loss.", _ALL),
        Option("optimizer", values.shortcut(OPTIMIZERS), "NAME|CODE",
               f"{', '.join(OPTIMIZERS)}; an optimizer's class; or f(model).", _STEPPING),
        *map(_of_optimizer, ("lr", "momentum", "weight_decay")),
        Option("scheduler", values.reference, "CODE", "f(optimizer) returns the scheduler."),
        Option("scheduler_interval", values.choice(["step", "epoch"]), "step|epoch",
               "When it steps. Default: step.", needs=("scheduler",)),
        Option("scheduler_monitor", values.word, "NAME",
               "The figure for ReduceLROnPlateau, such as val_accuracy.", needs=("scheduler",)),
        Option("configure", values.reference, "CODE",
               "f(builder) makes the settings that are objects. Options outrank it.", _ALL),
        Option("metrics", values.metrics, LIST,
               f"Any of {', '.join(NAMED_METRICS)}, or CODE as for --loss. train scores its "
               "result by them, on --validation.", ("train", "evaluate")),
        Option("weights", values.path, "PATH",
               "Load these first: safetensors, a state_dict or checkpoints.", _ALL),
        Option("output", values.file, "FILE",
               "For the trained weights: a state_dict if .pt, .pth or .bin, else safetensors."),
    ],
    "limits": [
        Option("epochs", values.count(), "N",
               "Default: 1, or no bound with another limit or early stopping."),
        Option("max_batches", values.count(), "N", "Stop after exactly so many."),
        Option("max_samples", values.count(), "N", "Stop after exactly so many."),
    ],
    "early stopping": [
        Option("early_stopping", values.choice(SCORES), "SCORE",
               f"Keep the weights of the epoch with the best {', '.join(SCORES)}.",
               needs=("validation",)),
        Option("patience", values.count(0), "EPOCHS",
               "Stop after so many without an improvement.", needs=_STOPPING),
        Option("min_improvement", values.number(at_least=0), "X",
               "Only a larger gain counts as one. Default: 0.", needs=("patience",)),
        Option("target_score", values.number(), "X",
               "Stop once the score is better.", needs=_STOPPING),
        Option("max_seconds", _SECONDS, "SECONDS",
               "Stop once the run has lasted so long.", needs=_STOPPING),
        Option("max_loss", values.number(), "X",
               "Stop if a batch's training loss is higher, or NaN.", needs=_STOPPING),
        Option("evaluate_every_n_epochs", values.count(), "N",
               "Score only every N-th epoch, from the first. Default: 1.", needs=_STOPPING),
    ],
    "checkpoints": [
        Option("checkpoints", values.directory, "DIR",
               "Save here at the end, on Ctrl-C or SIGTERM, and at these marks."),
        Option("checkpoint_every_batches", values.count(), "N",
               "Also save after each N batches.", needs=("checkpoints",)),
        Option("checkpoint_every_seconds", _SECONDS, "SECONDS",
               "Also save so often.", needs=("checkpoints",)),
        Option("checkpoint_keep", values.count_or_all, "N|all",
               "How many stay. Default: 5.", needs=("checkpoints",)),
        Option("resume", values.flag, SWITCH,
               "Go on from the newest, if there is one. The limits are then totals.",
               needs=("checkpoints", "configure")),
    ],
    "the Builder's settings": list(_settings()),
    "other hosts": [
        Option("listen", values.word, "HOST:PORT",
               "Admit `paralleltrain worker` here.", _BUILDING, ("key_file",)),
        Option("key_file", values.file, "FILE", "From keygen.", _BUILDING, ("listen",)),
        Option("min_workers", values.count(), "N",
               "Wait until there are so many in all. Default: 1.", _BUILDING, ("listen",)),
        Option("cluster", values.choice(ENGINES), "|".join(ENGINES),
               "Use the machines of this engine.", _BUILDING),
    ],
    "logs": [
        Option("csv_log", values.file, "FILE", "Add a row for each epoch."),
        Option("json_lines_log", values.file, "FILE", "The same, in JSON Lines."),
        Option("tensorboard", values.directory, "DIR", "The same, for TensorBoard."),
        Option("log_every_batches", values.count(), "N",
               "Also log after each N batches. Default: 100 for TensorBoard, else never.",
               needs=_LOGS),
        Option("report_every_rounds", values.count(), "N",
               "Write the speed and the loss to standard error."),
    ],
    "profiling": [
        Option("max_batch_num", values.count(), "N",
               "Batches to train, the skipped ones included. Default: 120.", ("profile",)),
        Option("first_batches_to_skip", values.count(0), "N",
               "These train untimed. Default: 20.", ("profile",)),
        Option("operators", values.flag, SWITCH,
               "Also time each of torch's operators. Default: yes.", ("profile",)),
        Option("sorted_key", values.choice(SORTED_KEYS), "|".join(SORTED_KEYS),
               "The operators' order. Default: total.", ("profile",)),
        Option("trace", values.file, "FILE", "Also write a Chrome trace.", ("profile",)),
    ],
    "tuning": [
        Option("tune_seconds", _SECONDS, "SECONDS",
               "About how long to train in all. Default: 20.", ("tune",)),
    ],
    "messages": [
        Option("json", values.flag, SWITCH,
               "Print the result as one line of JSON.", ("train", "evaluate")),
        Option("traceback", values.flag, SWITCH, "Show an error's traceback.", _ALL),
    ],
}
# fmt: on

OPTIONS = {option.name: option for group in GROUPS.values() for option in group}
