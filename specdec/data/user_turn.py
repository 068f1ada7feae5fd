"""How a chat template opens and ends a user's turn, found by rendering one."""

from contextlib import suppress
from typing import Any

from specdec.errors import SpecdecError, require
from specdec.targets.frontend import Frontend
from specdec.targets.messages import Chat

SYSTEM, USER = "SYSTEMWORDS", "USERWORDS"


class UserTurn:
    def __init__(self, frontend: Frontend, variables: dict[str, Any]) -> None:
        name, template = frontend.config.name, frontend.template
        advice = "so it cannot write its own prompts: use a chat model, or give data.path=."
        if template is None:
            raise SpecdecError(f"{name} has no chat template, {advice}")

        def rendered(**contents: str) -> str:
            messages = [{"role": role, "content": content} for role, content in contents.items()]
            return template.render(messages, Chat(messages, None, variables))

        self.plain, found, after = rendered(user=USER).partition(USER)
        require(
            found and after.strip(), f"The chat template of {name} does not mark the end of a user's turn, {advice}"
        )
        # Where a template refuses or drops a system message, its words go first in the user's turn.
        self.steered = f"{self.plain}{SYSTEM}\n\n"
        with suppress(SpecdecError):
            if SYSTEM in (before := rendered(system=SYSTEM, user=USER).partition(USER)[0]):
                self.steered = before

        # A token such as <|eot_id|>, or else plain words such as [/INST].
        after, added = after.lstrip(), frontend.tokenizer.get_added_vocab()
        token = max((text for text in added if after.startswith(text)), key=len, default=None)
        self.end_ids: list[int] = [added[token]] if token else []
        self.end_words: list[str] = [] if token else [after.splitlines()[0].rstrip()]

    def begun(self, system: str, opening: str) -> str:
        """The text from which the target goes on."""
        before = self.steered.replace(SYSTEM, system) if system else self.plain
        return (before + opening).rstrip(" ")
