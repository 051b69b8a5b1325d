"""Secrets in git addresses are told from user names."""

import pytest

from gpuhop.features.repo import urls


@pytest.mark.parametrize(
    ("url", "secret"),
    [
        ("https://me:p@ss/word@example.org/x", "p@ss/word"),
        ("https://me@lab.edu:hunter2@example.org/x", "hunter2"),
        (f"https://{'0a' * 20}@example.org/x", "0a" * 20),
        ("https://example.org/x?private_token=hunter2", "hunter2"),
        ("https://example.org:8443/x@y", None),
        ("ssh://git@example.org:22/x", None),
        ("git@example.org:me/x.git", None),
    ],
)
def test_what_counts_as_a_secret(url, secret):
    assert urls.secrets(url) == ([secret] if secret else [])
    assert not secret or (secret not in urls.masked(url) and urls.clean(url) == "https://example.org/x")


def test_a_clean_url_keeps_its_other_parameters():
    assert urls.clean("https://example.org/x?token=abc&ref=main") == "https://example.org/x?ref=main"
