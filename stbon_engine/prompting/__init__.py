"""Text in: from a prompt and its options to tokens and the grammar of the answer."""

from stbon_engine.prompting.matcher import Matcher
from stbon_engine.prompting.prompter import PreparedPrompt, Prompter

__all__ = ["Matcher", "PreparedPrompt", "Prompter"]
