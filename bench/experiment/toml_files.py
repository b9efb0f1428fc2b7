"""Finds and reads experiment files: the built-in suites and users' TOML files."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from curiobench.bench.experiment.parsing import check_nesting, make_nesting_error
from curiobench.bench.input_errors import InputError, match_name

SUITES = Path(__file__).parents[1] / "suites"
MAX_FILE_BYTES = 2**20
# tomllib needs memory that is quadratic in the number of parts of a dotted key.
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){100}""")


def list_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SUITES.glob("*.toml"))}


def find_experiment_path(name: str) -> Path:
    """Return the path of the experiment file or built-in suite `name`."""
    path = Path(name).expanduser()
    if path.suffix.lower() != ".toml" and not path.is_file():
        return list_suites()[match_name("suite", name, list_suites())]
    return path


def read_table(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`. Raises InputError if it is unreadable, invalid, too large or too deep."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError("the file is larger than the limit of 1 MiB")
        text = data.decode("utf-8-sig")
        if _LONG_DOTTED_KEY.search(text):
            raise make_nesting_error("the file")
        table = tomllib.loads(text)
        check_nesting("the file", table)
        return table
    except RecursionError:
        raise make_nesting_error("the file") from None
    except UnicodeError:
        raise InputError("the file is not UTF-8 text, as TOML must be: save it as UTF-8") from None
    except (OSError, ValueError) as error:  # invalid TOML, or an integer with too many digits
        raise InputError(str(getattr(error, "strerror", None) or error)) from None


def apply_extends(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return `table` merged over the suite that its `extends` key names, if any."""
    overrides = dict(table)
    if "extends" not in overrides:
        return overrides
    suite = list_suites()[match_name("suite", overrides.pop("extends"), list_suites())]
    return apply_extends(read_table(suite)) | overrides
