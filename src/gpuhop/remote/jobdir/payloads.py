"""How the job's own Python is made to run a module of `payloads/`, straight out of `runner.pyz`."""

PACKAGE = "_gpuhop"
FOLDER_COMMENT = "# imports from "  # In the code of a `map`, before a JSON string: a folder of the user's own modules.


def boot(runner: str, module: str) -> str:
    """Code for `python -c`, which leaves no name in `__main__`. `runner` is an expression for the zipapp's path."""
    package = f"type(__import__('sys'))({PACKAGE!r})"
    place = f"__import__('sys').modules.setdefault({PACKAGE!r}, {package}).__path__ = [{runner} + '/gpuhop']"
    return f"{place}; __import__('{PACKAGE}.payloads.{module}', fromlist=['main']).main()"
