"""This module makes the job's own Python run a module of `payloads/`, straight out of `runner.pyz`."""

PACKAGE = "_gpuhop"
FOLDER_COMMENT = "# imports from "  # In the code of a `map`, before a JSON string: a folder of the user's own modules.


def boot(runner: str, module: str) -> str:
    """Return code for `python -c` that runs the module's `main`, and leaves no name in `__main__`.

    `runner` is a Python expression for the path of `runner.pyz`.
    """
    package = f"type(__import__('sys'))({PACKAGE!r})"
    place = f"__import__('sys').modules.setdefault({PACKAGE!r}, {package}).__path__ = [{runner} + '/gpuhop']"
    return f"{place}; __import__('{PACKAGE}.payloads.{module}', fromlist=['main']).main()"
