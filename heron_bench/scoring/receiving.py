"""Getting, on a worker, the very detector that a task was made for.

What is wrong with a worker is one refusal, and is never recorded as the detector's failure.
"""

import os
from contextlib import suppress

from heron_bench.config.plugins import shown_name
from heron_bench.detectors.loading import Detector, load_detector
from heron_bench.errors import InputError
from heron_bench.scoring.tasks import Task


def receive(task: Task) -> Detector:
    spec, name = task.detector, shown_name(task.detector.name)
    if task.parcel:
        # The original comes first, since it has all of its folder around it.
        with suppress(InputError):
            if (original := load_detector(spec)).identity.key == task.detector_key:
                return original
        spec = spec.model_copy(update={"name": name}).located(task.parcel.unpack())
    try:
        detector = load_detector(spec)
    except InputError as error:
        if task.parcel:
            remedy = "Install what it imports on every node, and list what it opens in data_files."
        else:
            remedy = "Every node needs it, with the packages and files that it uses."
        raise InputError(f"A worker cannot load {name}. {remedy} The cause: {error}") from error
    if detector.identity.key != task.detector_key:
        raise InputError(
            f"A worker has another version of {name}. If it was edited during the scan, repeat "
            "the command. Otherwise install the same version on every node."
        )
    return detector


def refuse_if_left_behind(task: Task, detector: Detector, error: BaseException) -> None:
    """Raise if a detector failed for want of a file that lies beside its original only."""
    source, parcel = detector.file_source, task.parcel
    if not (source and parcel) or source.main == parcel.origin:
        return
    missing = None
    if isinstance(error, ModuleNotFoundError):
        missing = f"the module {error.name}"
    elif isinstance(error, OSError):
        # Not every library that cannot open a file fills in `filename`.
        folder = f"{source.root}{os.sep}"
        if folder in str(error):
            missing = f"a file ({str(error).replace(folder, '')})"
    if missing:
        raise InputError(
            f"A worker cannot see {parcel.origin}, and the copy that it was sent lacks {missing}. "
            "List what lies beside the detector in its data_files, and install the rest on every "
            "node."
        ) from error
