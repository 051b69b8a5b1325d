"""Whatever a release offered to scripts is still there: flags, config keys, JSON keys and Python names."""

import json

import pytest

pytestmark = pytest.mark.slow

FLAGS = """
    import click, json
    from gpuhop.cli.group import gpuhop as top

    def walk(command, words):
        options = [each for each in command.params if isinstance(each, click.Option) and not each.is_eager]
        flags = [[name] if each.is_flag else [name, "x"] for each in options for name in each.opts + each.secondary_opts]
        if words:
            yield words + sum(flags, [])
        for name in command.list_commands(None) if isinstance(command, click.Group) else []:
            yield from walk(command.get_command(None, name), words + [name])

    print(json.dumps(list(walk(top, []))))
"""
CONFIG_KEYS = """
    import json
    from gpuhop.model.options import OPTIONS
    from gpuhop.model.target import KINDS, SETTINGS

    targets = {kind: [key for key, setting in SETTINGS.items() if kind in setting.kinds] for kind in KINDS}
    print(json.dumps({"options": list(OPTIONS), "targets": targets}))
"""
PYTHON_NAMES = """
    import dataclasses, inspect, json, typing

    def describe(name, thing):
        yield name
        if inspect.isclass(thing):
            yield from (f"{name} is a {base.__name__}" for base in thing.__mro__)
            if dataclasses.is_dataclass(thing):
                yield from (f"{name}.{field.name}" for field in dataclasses.fields(thing))
            for member, value in vars(thing).items():
                if not member.startswith("_"):
                    yield from describe(f"{name}.{member}", value)
        elif inspect.isfunction(thing):
            for position, each in enumerate(inspect.signature(thing).parameters.values()):
                if each.kind == each.VAR_KEYWORD:
                    for keywords in typing.get_args(each.annotation):  # `submit` passes its own on, so it has none.
                        yield from (f"{name}({keyword}=)" for keyword in keywords.__annotations__)
                else:
                    place = "" if each.kind == each.KEYWORD_ONLY else position
                    yield f"{name}({place} {each.name} {each.kind} {each.default!r})"

    print(json.dumps([line for name in gpuhop.__all__ for line in describe(name, getattr(gpuhop, name))]))
"""
TRACE = {
    "traceEvents": [
        {"ph": "X", "cat": "user_annotation", "name": "ProfilerStep#1", "pid": 9, "tid": 9, "ts": 100, "dur": 900},
        {"ph": "X", "cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": 200, "dur": 700, "args": {"device": 0}},
    ]
}
SWEEP = ["--name", "s", "-p", "n=0,1", "--", "sh", "-c", "echo loss={n}; touch $GPUHOP_OUT/f; exit {n}"]
JSON_COMMANDS = [
    ["run", "--json", "--dry-run", "--", "true"],
    ["sweep", "--json", "--dry-run", *SWEEP],
    ["run", "--json", "--", "true"],
    ["sweep", "--json", *SWEEP],
    *([command, "--json"] for command in ("ls", "wait", "why", "report", "fetch", "env", "gpus")),
    ["status", "--json", "--all"],
    ["resume", "--json", "s"],
    ["cancel", "--json", "s"],
    ["rm", "--json", "-y", "s"],
    ["check", "--json", "cut.jsonl"],
    ["trace", "--json", "trace.json"],
    ["trace", "diff", "--json", "trace.json", "trace.json"],
    ["target", "ls", "--json"],
]


def paths_in(value, path=""):
    """Yield the path of every key in a JSON value."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from paths_in(inner, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path}[]"
        for inner in value:
            yield from paths_in(inner, f"{path}[]")


def test_every_released_command_takes_every_released_flag(hop, old):
    commands = json.loads(old.python(FLAGS).stdout)
    assert len(commands) > 30
    # An unknown flag is refused before --help is heard.
    assert "No such option" in hop.refused("run", "--unheard-of", "--help")
    hop.python(f"""
        import sys
        from gpuhop.cli import main
        for words in {commands!r}:
            sys.argv = ["gpuhop", *words, "--help"]
            try:
                main()
            except SystemExit as leaving:
                assert not leaving.code, words
    """)


def test_every_released_config_key_is_known(hop, old):
    keys = json.loads(old.python(CONFIG_KEYS).stdout)
    sections = {"defaults": [*keys["options"], "unheard-of"]}
    sections.update({f"targets.{kind}": names for kind, names in keys["targets"].items()})
    lines = []
    for section, names in sections.items():
        lines += [f"[{section}]", *(f'{name} = "x"' for name in names)]
        if section != "defaults":
            lines.append(f'kind = "{section.partition(".")[2]}"')
    hop.config.write_text("\n".join(lines))
    mistakes = hop.refused("run", "--", "true").splitlines()
    (unknown,) = [line for line in mistakes if "unknown key" in line or "is not a setting" in line]
    assert "unheard-of" in unknown


def test_every_released_json_key_and_exit_code_stays(hop, old):
    hop.gpus(1)
    hop.write("cut.jsonl", '{"a": 1}\n{"a": ')
    hop.write("trace.json", json.dumps(TRACE))
    before, after = ([client(*words, code=None) for words in JSON_COMMANDS] for client in (old, hop))
    for words, released, current in zip(JSON_COMMANDS, before, after, strict=True):
        assert current.returncode == released.returncode, words
        assert set(paths_in(json.loads(released.stdout))) <= set(paths_in(json.loads(current.stdout))), words


def test_every_released_python_name_argument_and_keyword_stays(hop, old):
    released, current = (set(json.loads(client.python(PYTHON_NAMES).stdout)) for client in (old, hop))
    assert {"Job.wait", "Status.cost", "sweep(per_gpu=)", "JobFailed is a GpuhopError"} <= released
    assert released <= current
