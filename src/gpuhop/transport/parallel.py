"""This module asks several targets at the same time, so that the slowest one sets the time, and not their sum."""

import select
import threading
from collections.abc import Callable, Sequence

from ..model.target import Target
from . import askpass, ssh

_POLL_SECONDS = 0.01


def for_each(targets: Sequence[Target], ask: Callable[[Target], None]) -> None:
    """Call `ask` for each target in a thread of its own, and raise the first error. Prompts come one at a time."""
    may_prompt_together = sum("host" in target.settings for target in targets) > 1 and askpass.has_terminal()
    prompts = askpass.Askpass() if may_prompt_together else None
    errors: list[Exception] = []

    def run(target: Target) -> None:
        ssh.login_variables.set(prompts.variables(target.name) if prompts else None)
        try:
            ask(target)
        except Exception as error:
            errors.append(error)

    # Daemons, so that Ctrl-C need not wait for a host that does not answer.
    threads = [threading.Thread(target=run, args=(target,), daemon=True) for target in targets]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while prompts and thread.is_alive():
                if select.select([prompts.listener], [], [], _POLL_SECONDS)[0]:
                    prompts.answer_one()
            thread.join()
    finally:
        if prompts:
            prompts.close()
    if errors:
        raise errors[0]
