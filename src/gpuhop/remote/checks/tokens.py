"""Find access tokens in a file's content."""

import re
from typing import List

from .findings import WARNING, Finding

SHORTEST_SECRET = 8  # A shorter value of --secret is not masked, since it may be any word.

# What each begins with, the rest, and whose it is.
_KINDS = (
    (b"hf_", rb"[A-Za-z]{34}", "Hugging Face"),
    (b"ghp_", rb"[A-Za-z0-9]{36}", "GitHub"),
    (b"github_pat_", rb"\w{60,}", "GitHub"),
    (b"glpat-", rb"[\w-]{20,}", "GitLab"),
    (b"AKIA", rb"[A-Z2-7]{16}", "AWS"),
    (b"rpa_", rb"[A-Za-z0-9]{40,}", "RunPod"),
    (b"sk-", rb"(?:(?:proj|ant)-[\w-]{40,}|[A-Za-z0-9]{48})", "OpenAI or Anthropic"),
    (b"WANDB_API_KEY", rb"""['"\] ]*[=:] *['"]?[0-9a-f]{40}""", "Weights & Biases"),
)


def find(path: str, content: bytes) -> List[Finding]:
    """Return a warning about the first token found, if any. The warning never repeats the token itself."""
    for start, rest, owner in _KINDS:
        if start in content:
            for match in re.finditer(rb"(?<![A-Za-z0-9+/])" + start + rest + rb"(?![A-Za-z0-9+/])", content):
                body = match.group()[len(start) :]
                if len(set(body)) > 8 and b"EXAMPLE" not in body.upper():  # Not a placeholder.
                    line = content.count(b"\n", 0, match.start()) + 1
                    advice = "Take it out, pass it with --secret, and replace it if it was ever shared"
                    return [Finding(path, WARNING, "token", f"line {line} holds a token for {owner}. {advice}")]
    return []


def masked(text: str) -> str:
    """Return the text with `***` for the tokens that can be told by their shape, and for credentials in URLs."""
    text = re.sub("|".join((start + rest).decode() for start, rest, _ in _KINDS), "***", text)
    text = re.sub(r"(?i)([?&][\w-]{0,30}(?:token|key|sig|signature|credential|password)=)[^&\s'\"]+", r"\1***", text)
    return re.sub(r"(://)[^/@\s]+@", r"\1***@", text)
