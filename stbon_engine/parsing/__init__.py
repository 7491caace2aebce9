"""Text out: from a branch's tokens to text, and from text to reasoning, answer and tool calls."""

from stbon_engine.parsing.branch_text import BranchText
from stbon_engine.parsing.reply_parser import ReplyParser

__all__ = ["BranchText", "ReplyParser"]
