"""A LangChain agent that calls a tool, reads its result and answers. It needs `langchain`.

Run: python examples/langchain_agent.py [MODEL_ID]
"""

import sys

from langchain.agents import create_agent

from stbon_engine.options import DEFAULT_MODEL
from stbon_integrations import ChatSTBoN


def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


def main(model_id: str = DEFAULT_MODEL) -> None:
    agent = create_agent(ChatSTBoN(model_id=model_id, max_tokens=96, seed=0), tools=[multiply])
    state = agent.invoke({"messages": [{"role": "user", "content": "What is 1234 times 5678?"}]})
    for message in state["messages"]:
        message.pretty_print()


if __name__ == "__main__":
    main(*sys.argv[1:])
