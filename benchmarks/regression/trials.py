"""Times runs on whichever copy of the library it imports: a line of JSON in, the seconds out."""

import json
import sys

from benchmarks import ours, tasks
from benchmarks.runs import Run
from benchmarks.warm import workers_kept


def main() -> None:
    with workers_kept():
        for line in sys.stdin:
            fields = json.loads(line)
            run = Run(**fields | {"source": tasks.Source(*fields["source"])})
            print(ours.train(run).seconds, flush=True)


if __name__ == "__main__":
    main()
