"""What a target is steered to ask about when it writes its own prompts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random
from string import Template
from typing import Any

import yaml
from pydantic import BaseModel, Field, ValidationError

from specdec.errors import SpecdecError, require

DEFAULT_TOPICS = Path(__file__).with_name("default_topics.yaml")


class Topic(BaseModel, extra="forbid"):
    weight: float = Field(1, gt=0, allow_inf_nan=False)
    system: str = ""  # the target sees it while it writes, and it is no part of the prompt
    openings: list[str] = Field([""], min_length=1)  # the prompt's first words, from which the target goes on
    until: str | None = Field(None, min_length=1)  # the target's part ends with this, if the turn has not ended before
    endings: list[str] = Field([""], min_length=1)  # put after the target's part
    max_tokens: int = Field(128, gt=0)  # of the target's part


@dataclass
class Steering:
    """For one prompt, with the words filled in."""

    topic: str
    system: str
    opening: str
    ending: str
    until: str | None
    max_tokens: int


class Topics(BaseModel, extra="forbid"):
    topics: dict[str, Topic] = Field(min_length=1)
    words: dict[str, list[str]] = {}  # $name in a topic's text stands for one of these
    temperature: float = Field(1, gt=0, allow_inf_nan=False)
    top_p: float = Field(0.9, gt=0, le=1)

    def draw(self, random: Random) -> Steering:
        (name,) = random.choices(list(self.topics), [topic.weight for topic in self.topics.values()])
        topic = self.topics[name]
        return self.steering(name, random.choice(topic.openings), random.choice(topic.endings), random.choice)

    def longest(self) -> Iterator[Steering]:
        """One for each topic, with the longest of its openings and of the words."""
        for name, topic in self.topics.items():
            filled = (self.steering(name, text, "", lambda words: max(words, key=len)) for text in topic.openings)
            yield max(filled, key=lambda steering: len(steering.opening))

    def steering(self, name: str, opening: str, ending: str, choose: Callable[[list[str]], str]) -> Steering:
        topic = self.topics[name]
        texts = [Template(text) for text in (topic.system, opening, ending)]
        words = {key: choose(self.words[key]) for text in texts for key in text.get_identifiers()}
        system, opening, ending = (text.substitute(words) for text in texts)
        # Most tokens begin with their space, so a model is lost after a space of its own.
        return Steering(name, system, opening.rstrip(" "), ending, topic.until, topic.max_tokens)


class AsWritten(yaml.SafeLoader):
    """YAML would read No as false, 1.50 as 1.5 and 12:30 as 750, and keep only the last of two equal keys."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and not node.tag.endswith(":null"):
            return node.value  # pydantic makes numbers of those that must be
        return super().construct_object(node, deep)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            require((name := str(key.value)) not in seen, f"line {key.start_mark.line + 1} names {name} a second time")
            seen.add(name)
        return node


def read_topics(path: str | Path) -> Topics:
    try:
        topics = Topics.model_validate(yaml.load(Path(path).expanduser().read_bytes(), AsWritten))
    except OSError as error:
        raise SpecdecError(f"Cannot read {path} ({error.strerror}): check data.topics=.") from None
    except SpecdecError as error:
        raise SpecdecError(f"{path}: {error}: rename or remove one.") from None
    except yaml.YAMLError as error:
        raise SpecdecError(f"{path} is no YAML in UTF-8 or UTF-16: {' '.join(str(error).split())}") from None
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"])) or "the whole file"
        raise SpecdecError(f"{path}: {place}: {fault['msg']}. {DEFAULT_TOPICS} shows the format.") from None
    for name, topic in topics.topics.items():
        for text in map(Template, [topic.system, *topic.openings, *topic.endings]):
            require(text.is_valid(), f"{path}: the topic {name} has a $ before no name: write $$ for a dollar sign.")
            for key in text.get_identifiers():
                require(topics.words.get(key), f"{path}: the topic {name} has ${key}: list some under words.{key}.")
    return topics
