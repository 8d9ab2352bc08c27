"""Train Wide&Deep on census records or Criteo clicks, and report the test AUC.

Without a test file that has labels, the last tenth of the training file is held out for that.
"""

import argparse
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, TensorDataset

from examples import delimited
from examples.demo import positive
from paralleltrain import ParallelTrainError, ParallelWrapper, embeddings, optim

VOCABULARY, WIDTH, SERVERS = 200_000, 8, 2
_MOST_ROWS = 2**31
_WRAPPER_FLAGS = ("workers", "placement", "servers", "cache", "row_averaging", "full_batch")


class WideAndDeep(nn.Module):
    """A linear model and an MLP over the same ids (Cheng et al., arXiv:1606.07792)."""

    def __init__(self, fields: int, vocabulary: int = VOCABULARY, width: int = WIDTH) -> None:
        super().__init__()
        self.wide = nn.EmbeddingBag(vocabulary, 1, mode="sum", sparse=True)
        self.deep = nn.Embedding(vocabulary, width, sparse=True)
        hidden = [nn.Linear(fields * width, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()]
        self.mlp = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(32, 1))
        # A category that training never saw should add next to nothing.
        nn.init.zeros_(self.wide.weight)
        nn.init.normal_(self.deep.weight, std=0.01)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """A logit for each record."""
        return (self.wide(ids) + self.mlp(self.deep(ids))).squeeze(1)


def make_optimizers(model: WideAndDeep) -> dict[str, torch.optim.Optimizer]:
    return {
        "wide": optim.FTRL(model.wide.parameters(), lr=0.05, l1=1e-8, l2=1e-8),
        "deep": optim.LazyAdam(model.deep.parameters(), lr=3e-3),
        "mlp": torch.optim.Adam(model.mlp.parameters(), lr=3e-3),
    }


def load_data(
    train_file: Path, test_file: Path | None = None, vocabulary: int = VOCABULARY
) -> tuple[TensorDataset, TensorDataset, TensorDataset]:
    """Ids and labels to train on, the same to test on, and ids to predict for."""
    train = delimited.read(train_file, vocabulary)
    if train.labels is None:
        raise delimited.FormatError(
            f"{train_file} has no {train.layout.label} column to train on. Name the file with "
            "labels first"
        )
    test = delimited.read(test_file, vocabulary) if test_file else None
    if test and test.layout != train.layout:
        raise delimited.FormatError(
            f"{train_file} has the {train.layout.name} layout, and {test_file} the "
            f"{test.layout.name} one. Name two files of one layout"
        )
    if test and test.labels is not None:
        trained, tested = (train.ids, train.labels), (test.ids, test.labels)
        tested_name = str(test_file)
    else:
        kept = len(train.ids) * 9 // 10
        trained, tested = (
            (train.ids[s], train.labels[s]) for s in (slice(kept), slice(kept, None))
        )
        tested_name = f"The last tenth of {train_file}"
    if len(tested[1].unique()) < 2:
        raise delimited.FormatError(
            f"{tested_name} has one class only, and so no AUC. Name a test file that has both"
        )
    asked = test.ids if test else tested[0]
    return TensorDataset(*trained), TensorDataset(*tested), TensorDataset(asked)


def train_plainly(model: WideAndDeep, loader: DataLoader, epochs: int) -> None:
    optimizers = make_optimizers(model).values()
    for _ in range(epochs):
        for ids, labels in loader:
            model.zero_grad()
            binary_cross_entropy_with_logits(model(ids), labels).backward()
            for optimizer in optimizers:
                optimizer.step()


def _run_plainly(
    model: WideAndDeep, train: DataLoader, test: DataLoader, asked: DataLoader, epochs: int
) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    train_plainly(model, train, epochs)
    print(f"Trained in a plain loop in {time.perf_counter() - start:.1f} s")
    with torch.no_grad():
        scores, logits = (torch.cat([model(each[0]) for each in data]) for data in (test, asked))
    return _auc(scores, torch.cat([labels for _, labels in test])), logits


def _auc(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """The chance that a positive outscores a negative, with a tie counting half."""
    positives, negatives = scores[labels == 1], scores[labels == 0].sort().values
    beaten = [torch.searchsorted(negatives, positives, side=side) for side in ("left", "right")]
    return torch.cat(beaten).double().mean().item() / len(negatives)


def _wrapper(model: WideAndDeep, options: argparse.Namespace) -> ParallelWrapper:
    builder = (
        ParallelWrapper.Builder(model)
        .optimizer(make_optimizers(model))
        .loss(binary_cross_entropy_with_logits)
        .seed(options.seed)
    )
    if options.workers:
        builder.workers(options.workers)
    if options.placement == "host":
        builder.table_placement(embeddings.HostDeviceMix(vocab_cache_size=options.cache))
    elif options.placement == "server":
        servers = options.servers or SERVERS
        builder.table_placement(
            embeddings.ParameterServer(servers=servers, vocab_cache_size=options.cache)
        )
    if options.row_averaging:
        builder.row_averaging(options.row_averaging)
    if options.full_batch:
        builder.full_batch(True)
    if options.checkpoints:
        builder.checkpoints(options.checkpoints, every_seconds=60, keep=2)
    return builder.build()


def _run_in_parallel(
    model: WideAndDeep,
    train: DataLoader,
    test: DataLoader,
    asked: DataLoader,
    options: argparse.Namespace,
) -> tuple[float, torch.Tensor]:
    with _wrapper(model, options) as wrapper:
        result = wrapper.fit(train, options.epochs, resume=options.resume)
        print(f"Trained on {result.samples:,} records in {result.seconds:.1f} s")
        if options.cache and result.samples:
            print(f"Cache hit rate: {result.cache_hit_rate:.2%}")
        return wrapper.evaluate(test, ["auc"])["auc"], wrapper.predict(asked)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.wide_and_deep", description=__doc__)
    add = parser.add_argument
    add("train", type=_path, help="such as adult.data, or Criteo's train.txt")
    add("test", type=_path, nargs="?", help="the records to predict for, with labels or without")
    add("--predictions", type=_path, metavar="FILE", help="gets each one's probability, by line")
    add("--epochs", type=positive, default=4, help="(%(default)s)")
    add("--batch-size", type=positive, default=256, help="(%(default)s)")
    add("--seed", type=int, default=0, help="(%(default)s)")
    add("--vocabulary", type=positive, default=VOCABULARY, help="rows of a table (%(default)s)")
    add("--width", type=positive, default=WIDTH, help="of the deep table (%(default)s)")
    add("--plain", action="store_true", help="train in one plain PyTorch loop, for comparison")
    add("--workers", type=positive, help="(one for each GPU, or chosen for the job)")
    add(
        "--placement",
        type=str.lower,
        choices=["replicas", "host", "server"],
        help="of the tables: on every worker (default), once in host memory, or on servers",
    )
    add("--servers", type=positive, help=f"for --placement server ({SERVERS})")
    add("--cache", type=positive, metavar="ROWS", help="on each worker, for host or server")
    add(
        "--row-averaging",
        type=str.lower,
        choices=["all", "touched"],
        help="average the replicas, each row over all workers or those that touched it",
    )
    add(
        "--full-batch",
        action="store_true",
        help="split each batch among the workers also with a placed table or --row-averaging",
    )
    add("--checkpoints", type=_path, metavar="FOLDER", help="save each minute, and at the end")
    add("--resume", action="store_true", help="go on from there; --epochs is then the total")
    return parser


def _conflict(options: argparse.Namespace) -> str | None:
    is_placed, out = options.placement in ("host", "server"), options.predictions
    if options.cache and not is_placed:
        return "--cache needs --placement host or server, as a replica has every row already"
    if options.servers and options.placement != "server":
        return "--servers needs --placement server"
    if options.row_averaging and is_placed:
        return "--row-averaging is for replicas, as a placed table exists once. Leave it out"
    if options.resume and not options.checkpoints:
        return "--resume needs --checkpoints FOLDER"
    if options.plain and options.checkpoints:
        return "--plain saves no checkpoints. Leave one of them out"
    if options.vocabulary > _MOST_ROWS or not 0 <= options.seed < 2**63:
        return f"--vocabulary is at most {_MOST_ROWS}, and --seed from 0 to 2**63 - 1"
    if out and (out.is_dir() or not out.parent.is_dir()):
        return f"--predictions: {out} is not a file in a folder that exists"
    if out and out.resolve() in [each.resolve() for each in (options.train, options.test) if each]:
        return f"--predictions would overwrite {out}. Name another file"
    return None


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    if conflict := _conflict(options):
        parser.error(conflict)
    try:
        train, test, asked = load_data(options.train, options.test, options.vocabulary)
    except delimited.FormatError as error:
        parser.error(str(error))
    has_labels = options.test and asked.tensors[0] is test.tensors[0]
    source = "" if has_labels else " (held out, for want of a test file with labels)"
    print(f"{len(train):,} records to train on, {len(test):,} to test on{source}", flush=True)

    torch.manual_seed(options.seed)
    model = WideAndDeep(train.tensors[0].shape[1], options.vocabulary, options.width)
    # With a generator of its own, the loader shuffles alike with the wrapper and without.
    generator = torch.Generator().manual_seed(options.seed)
    loaders = (
        DataLoader(train, options.batch_size, shuffle=True, generator=generator),
        DataLoader(test, options.batch_size),
        DataLoader(asked, options.batch_size),
    )
    if options.plain:
        if given := [f"--{n.replace('_', '-')}" for n in _WRAPPER_FLAGS if getattr(options, n)]:
            print(f"--plain is one process with its own tables, in place of {', '.join(given)}")
        auc, logits = _run_plainly(model, *loaders, options.epochs)
    else:
        try:
            auc, logits = _run_in_parallel(model, *loaders, options)
        except (ParallelTrainError, ValueError) as error:
            parser.exit(1, f"{error}\n")

    probabilities = logits.double().sigmoid()
    print(f"Test AUC: {auc:.4f}")
    print(f"Mean probability of {len(probabilities):,} predictions: {probabilities.mean():.4f}")
    if options.predictions:
        options.predictions.write_text("".join(f"{p:.8g}\n" for p in probabilities.tolist()))


if __name__ == "__main__":
    main()
