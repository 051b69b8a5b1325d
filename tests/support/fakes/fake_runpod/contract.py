"""Checks requests and replies against RunPod's OpenAPI file. Without the file, everything passes."""

import functools
import json
import re
from pathlib import Path

from jsonschema import Draft202012Validator

from .messages import EVENTS

SPEC = Path(__file__).resolve().parents[5] / "shared/reference/runpod/openapi-v2.json"


def request_errors(request):
    operation = _operation(request)
    if not operation:
        return []
    errors = []
    for parameter in map(_resolve, operation.get("parameters", [])):
        name, schema = parameter["name"], parameter["schema"]
        if parameter["in"] == "query" and name in request.query:
            errors += _errors(schema, _parse(request.query[name], schema), name)
    if "requestBody" in operation:
        errors += _errors(operation["requestBody"]["content"]["application/json"]["schema"], request.body, "body")
    return errors


def reply_errors(request, reply):
    operation = _operation(request)
    if not operation:
        return []
    responses = operation["responses"]
    if reply.status < 400 and str(reply.status) not in responses:
        return [f"status {reply.status} is not documented"]
    content = _resolve(responses.get(str(reply.status), responses["default"])).get("content")
    if not content:
        return [] if reply.body is None else ["the reply should have no body"]
    if reply.type not in content:
        return [f"{reply.type} is not documented"]
    return [] if reply.type == EVENTS else _errors(content[reply.type]["schema"], reply.body, "reply")


@functools.cache
def _spec():
    """The file, with what the service has gained since it was saved."""
    if not SPEC.exists():
        return {"paths": {}}
    spec = json.loads(SPEC.read_text())
    schemas = spec["components"]["schemas"]
    words, amount = {"type": "array", "items": {"type": "string"}}, {"type": "integer", "minimum": 1}
    schemas["BaseContainerConfig"]["properties"].update(entrypoint=words, cmd=words)
    schemas["CreateGpuConfig"]["properties"] = {"minRamPerGpu": amount, "minVcpuCountPerGpu": amount}
    return spec


def _operation(request):
    for template, operations in _spec()["paths"].items():
        if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", template), request.path):
            return operations.get(request.method.lower())
    return None


def _resolve(node):
    if "$ref" not in node:
        return node
    return functools.reduce(dict.get, node["$ref"].split("/")[1:], _spec())


def _parse(text, schema):
    match schema.get("type"):
        case "array":
            return text.split(",")
        case "integer" if re.fullmatch(r"-?\d+", text):
            return int(text)
        case "boolean" if text in ("true", "false"):
            return text == "true"
    return text


def _errors(schema, value, what):
    validator = Draft202012Validator(schema | {"components": _spec()["components"]})
    return [f"{what}{error.json_path[1:]}: {error.message}" for error in validator.iter_errors(value)]
