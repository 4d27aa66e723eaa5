"""The program of a rank that rank 0 has started."""

import json
import logging
import sys

from ...registry.errors import RankError
from ..loading.model import Model
from ..planning.options import Options
from .cores import confine
from .place import Place
from .workers import failure_file


def main(job_as_json: str) -> None:
    job = json.loads(job_as_json)
    place = Place(**job["place"])
    logging.disable(logging.WARNING)  # rank 0 says the same
    confine(set(job["cores"]), job["threads"])
    try:
        Model(job["model"], Options(**job["options"]), place).load()
    except RankError:
        sys.exit(1)
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        failure_file(job["place"]["meeting"], place.rank).write_text(message, encoding="utf-8")
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
