"""A place for the cases that write files."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from meshcast import dist


@contextlib.contextmanager
def shared_folder():
    """Yields an empty folder that is the same in every process of a job on one machine."""
    owner = os.getppid() if dist.process_count() > 1 else os.getpid()
    folder = Path(tempfile.gettempdir(), f"meshcast-audit-{owner}")
    folder.mkdir(0o700, exist_ok=True)
    try:
        yield folder
        dist.barrier()
    finally:
        if dist.process_index() == 0:
            shutil.rmtree(folder)
    dist.barrier()
