"""Types for keys of text, by which the command line knows how to read them.

A plain `str` is a name: it is taken as typed, but for a ${...} that names another key.
"""

from typing import Annotated

PathText = Annotated[str, "path"]  # a name in which a leading ~ is the home folder
FreeText = Annotated[str, "free"]  # words for the target, or from the data; ${...} is text, but in data.instruction
