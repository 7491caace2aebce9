"""A LlamaIndex agent that calls a tool, reads its result and answers.

Run: python examples/llama_index_agent.py [MODEL_ID]
"""

import asyncio
import sys

from llama_index.core.agent.workflow import FunctionAgent, ToolCallResult

from stbon_engine.options import DEFAULT_MODEL
from stbon_integrations.llama_index import STBoNLLM


def get_stock(product: str) -> int:
    """Get how many units of a product are in the warehouse."""
    return {"bolts": 420, "nuts": 75}.get(product.lower(), 0)


async def main(model_id: str = DEFAULT_MODEL) -> None:
    agent = FunctionAgent(llm=STBoNLLM(model_id=model_id, max_tokens=96, seed=0), tools=[get_stock])
    run = agent.run("How many bolts are in the warehouse?")
    async for event in run.stream_events():
        if isinstance(event, ToolCallResult):
            print(f"Tool: {event.tool_name}({event.tool_kwargs}) gave {event.tool_output}")
    print(f"Answer: {await run}")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
