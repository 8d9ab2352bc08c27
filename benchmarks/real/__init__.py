"""Real jobs, each written as a tutorial would write it, and timed from start to exit.

Imports are on the clock. So the jobs and the peers' loops import nothing from paralleltrain.
"""

JOBS = ["cnn", "resnet", "transformer", "speech", "lora", "wide_deep"]

AS_WRITTEN, TUNED, DDP = "as-written", "tuned", "ddp"
OURS, AUTO, COMPILED = "paralleltrain", "auto-precision", "compiled"
#: Their names on the command line, and in the tables.
CONTENDERS = {
    AS_WRITTEN: "as written",
    TUNED: "one process, tuned",
    DDP: "DDP, tuned",
    OURS: "paralleltrain",
    AUTO: "paralleltrain, auto precision",
    COMPILED: "paralleltrain, compiled",
}
