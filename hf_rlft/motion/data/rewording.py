"""Other ways to say an English caption. RL needs no motion to go with a prompt, so it can learn from these too."""

import re

import numpy as np

_SUBJECT = re.compile(
    r"^\W*(?:(?:an?|the|this) )?(?:person|man|woman|figure|sim|toon|human|guy|someone)\b(?!['’])", re.I
)
_SUBJECTS = ("he", "she", "someone", "somebody", "a woman", "a girl", "a boy", "a kid", "a man", "the character", "")
_CLAUSE_BREAK = re.compile(r"[,.;]? (?:and )?then |[,.;] and |\. ", re.I)
_LEAST_WORDS = 3


def reword(caption: str, generator: np.random.Generator) -> str:
    """Give a caption another subject and, half of the time, keep just one of its steps.

    Nearly every caption of a data set begins "a person", and a small LM is thrown by one that does not.
    """
    action, has_subject = _SUBJECT.subn("", caption)
    steps = [step for step in _CLAUSE_BREAK.split(action) if len(step.split()) >= _LEAST_WORDS]
    if len(steps) > 1 and generator.random() < 0.5:
        action = steps[generator.integers(len(steps))]
    subject = generator.choice(_SUBJECTS) if has_subject else ""
    return f"{subject} {action.strip(' .')}".strip() or caption
