"""The meta classifier's features of one checkpoint, against reading that file from the cache."""

from functools import partial

import timing

from heron_bench.detectors.meta import weight_statistics


def main() -> None:
    stage = timing.Stage(timing.argument_parser(__doc__).parse_args())
    file = stage.folder / "model.safetensors"
    works = {
        "reading the checkpoint": file.read_bytes,
        f"{timing.OURS}, with loading": lambda: weight_statistics(stage.new_model()),
    }
    stage.race({name: partial(stage.seconds, work) for name, work in works.items()}, "s")


if __name__ == "__main__":
    main()
