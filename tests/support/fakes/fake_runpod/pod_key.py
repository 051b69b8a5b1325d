"""What a pod's own key can do: stop or end that pod, in the ways the test allows."""

import json
import re

from .messages import Problem, Reply
from .routes import act


def answer(service, request, pod):
    way, action = _intent(request, pod)
    if way not in service.pod_key_may:
        raise Problem(403, "this key may not do that")
    reply = act(service, pod, action, way)
    if way != "graphql":
        return reply
    stopped = {"podStop": {"id": pod.id, "desiredStatus": "EXITED"}}
    return Reply(200, {"data": stopped if action == "stop" else {"podTerminate": None}})


def _intent(request, pod):
    call, own = (request.method, request.path), f"/v2/pods/{pod.id}"
    if call == ("DELETE", own):
        return "delete", "terminate"
    if call == ("POST", f"{own}/action") and (action := request.body["action"]) in ("stop", "terminate"):
        return "runpodctl" if request.headers["User-Agent"] == "runpodctl" else action, action
    if call == ("POST", "/graphql"):
        query = request.body.get("query", "")
        mutation = re.match(r"\s*mutation\b.*\{\s*pod(Terminate|Stop)\s*\(\s*input\s*:", query, re.DOTALL)
        if not mutation:
            raise Problem(400, "only the mutations podTerminate and podStop are known")
        if f'"{pod.id}"' in query + json.dumps(request.body.get("variables")):
            return "graphql", mutation[1].lower()
    return None, None
