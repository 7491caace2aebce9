"""A LangChain chain that streams a best-of-10 answer.

Run: python examples/langchain_chain.py [MODEL_ID]
"""

import sys

from langchain_core.prompts import ChatPromptTemplate

from stbon_engine.options import DEFAULT_MODEL
from stbon_integrations import STBoNLLM


def main(model_id: str = DEFAULT_MODEL) -> None:
    prompt = ChatPromptTemplate(
        [("system", "You answer in one sentence."), ("human", "What is the capital of {country}?")]
    )
    chain = prompt | STBoNLLM(model_id=model_id, max_tokens=48, seed=0)

    for text in chain.stream({"country": "France"}):
        print(text, end="", flush=True)
    print()

    # The prompts of a batch share the model's steps.
    for answer in chain.batch([{"country": "Japan"}, {"country": "Italy"}]):
        print(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
