"""How often each framework's agent calls the right tools, reads their results and answers.

Run: python benchmarks/agents.py [--model ID] [--agent NAME] [--tasks N] [--chained] [--no-thinking]

A task passes if every tool that it needs was called and the final answer holds every expected
value. No value is in the question, so the model must have read it from a result. A greeting
passes if it gets an answer and no call. A structured task passes if `ToolStrategy` ends with the
expected values.
"""

import argparse
import asyncio
import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage
from llama_index.core.agent.workflow import AgentOutput, FunctionAgent
from pydantic import BaseModel

from stbon_engine.options import DEFAULT_MODEL
from stbon_integrations import ChatSTBoN
from stbon_integrations.batching import run_together
from stbon_integrations.llama_index import STBoNLLM

MAX_TURNS = 6


def multiply(a: int, b: int) -> int:
    """Multiply two integers."""
    return a * b


def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    return f"{_look_up(city, oslo=-7, cairo=34, lima=19)} degrees Celsius"


def get_stock(product: str) -> str:
    """Get how many units of a product are in the warehouse."""
    return f"{_look_up(product, bolt=423, hinge=76)} units"


def get_price(product: str) -> str:
    """Get the price of a product."""
    return f"{_look_up(product, kettle=37, hinge=14)} dollars"


def get_order_status(order_id: str) -> str:
    """Get the status of an order."""
    return _look_up(order_id, a17="delayed", b52="delivered")


def get_extension(department: str) -> str:
    """Get the phone extension of a department."""
    return _look_up(department, billing="4417", support="2093")


def get_gate(flight: str) -> str:
    """Get the departure gate of a flight."""
    return _look_up(flight, xy204="C31", xy918="D12")


def get_owner(project: str) -> str:
    """Get the department that owns a project."""
    return _look_up(project, atlas="billing", borealis="support")


def get_last_order(customer: str) -> str:
    """Get the id of a customer's last order."""
    return _look_up(customer, ines="A17", omar="B52")


def get_flight(passenger: str) -> str:
    """Get the number of the flight that a passenger is booked on."""
    return _look_up(passenger, ines="XY918", omar="XY204")


def get_home_city(person: str) -> str:
    """Get the city that a person lives in."""
    return _look_up(person, ines="Lima", omar="Cairo")


def convert_currency(amount: float, source: str, target: str) -> str:
    """Convert money between currencies, given by codes such as USD and EUR."""
    rate = partial(_look_up, usd=1.0, eur=0.92, jpy=151.0)
    return f"{amount * rate(target) / rate(source):g} {target}"


def count_letters(word: str) -> int:
    """Count the letters in a word."""
    return len(word)


def _look_up(query: str, **table: Any) -> Any:
    for key, value in table.items():
        if key in query.lower().replace(" ", ""):
            return value
    raise ValueError(f"Nothing is known about {query!r}.")


class Ticket(BaseModel):
    """A support ticket."""

    order_id: str
    status: str


class Weather(BaseModel):
    city: str
    degrees: int


Tool = Callable[..., Any]


@dataclass(frozen=True)
class Task:
    question: str
    needed: list[Tool]
    expected: list[str]
    unneeded: list[Tool] = field(default_factory=list)
    answer_type: type[BaseModel] | None = None

    @property
    def label(self) -> str:
        if self.answer_type:
            return "ToolStrategy tasks solved"
        return "tasks solved" if self.needed else "greetings with no call"


# fmt: off
TASKS = [
    Task("What is 1234 times 5678?", [multiply], ["7006652"]),
    Task("How warm is it in Cairo right now?", [get_temperature], ["34"]),
    Task("What are the temperature in Lima and the gate of flight XY204?",
         [get_temperature, get_gate], ["19", "C31"]),
    Task("How many bolts do we have in the warehouse?", [get_stock], ["423"]),
    Task("Has anything happened with my order A17?", [get_order_status], ["delayed"]),
    Task("Which extension do I dial for billing?", [get_extension], ["4417"]),
    Task("Which gate does flight XY918 leave from?", [get_gate], ["D12"]),
    Task("Convert 250 USD to EUR.", [convert_currency], ["230"]),
    Task("How many letters are in the word 'counterrevolutionary'?", [count_letters], ["20"]),
    Task("Add 48213 and 9977.", [add], ["58190"], [multiply]),
    Task("A box holds 347 screws. How many are in 29 boxes?", [multiply], ["10063"], [add]),
    Task("What does a kettle cost?", [get_price], ["37"], [get_stock]),
    Task("Are there any hinges left? Give me the number.", [get_stock], ["76"], [get_price]),
    Task("I am flying to Oslo. What is the temperature there?",
         [get_temperature], ["-7"], [get_gate]),
    Task("Check the status of order B52, please.",
         [get_order_status], ["delivered"], [get_extension]),
    Task("Who owns project Atlas?", [get_owner], ["billing"], [get_extension]),
    Task("Compare the temperatures in Cairo and Lima.", [get_temperature], ["34", "19"]),
    Task("Tell me the price of a hinge and how many are in stock.",
         [get_price, get_stock], ["14", "76"]),
    Task("Get the status of order A17 and the extension of support.",
         [get_order_status, get_extension], ["delayed", "2093"]),
    Task("Find the department that owns project Atlas, then get that department's extension.",
         [get_owner, get_extension], ["4417"]),
]
# Each needs one tool's result as the next tool's argument.
CHAINS = [
    TASKS[-1],
    Task("Which extension reaches the owners of project Borealis?",
         [get_owner, get_extension], ["2093"]),
    Task("What is the status of Ines's last order?",
         [get_last_order, get_order_status], ["delayed"]),
    Task("Which gate does Omar's flight leave from?", [get_flight, get_gate], ["C31"]),
    Task("How warm is it where Ines lives?", [get_home_city, get_temperature], ["19"]),
    Task("What does a kettle cost in JPY?", [get_price, convert_currency], ["5587"]),
    Task("Each bolt weighs 37 grams. Use the tools to work out what our stock of bolts weighs.",
         [get_stock, multiply], ["15651"]),
    Task("With the tools, add 48213 and 9977, then multiply the sum by 73.",
         [add, multiply], ["4247870"]),
]
STRUCTURED = [
    Task("Make a ticket for order A17.", [get_order_status], ["delayed"], [], Ticket),
    Task("What is the status of order B52?", [get_order_status], ["delivered"], [], Ticket),
    Task("How warm is it in Cairo?", [get_temperature], ["34"], [get_gate], Weather),
]
GREETINGS = [
    Task("Hello!", [], [], [multiply]),
    Task("Hi, how are you today?", [], [], [get_temperature, get_gate]),
    Task("Good morning.", [], [], [get_order_status]),
    Task("Thanks, that is all. Goodbye!", [], [], [get_stock, get_price]),
]
# fmt: on


@dataclass(frozen=True)
class Run:
    answer: str
    called: list[str]
    usages: list[dict[str, int]]
    """One for each of the model's turns."""

    def passes(self, task: Task) -> bool:
        if not task.needed:
            return bool(self.answer.strip()) and not self.called
        answer = re.sub(r"(?<=\d),(?=\d{3})", "", self.answer)
        return {tool.__name__ for tool in task.needed} <= set(self.called) and all(
            re.search(rf"(?<!\w){re.escape(value)}(?!\d)", answer, re.I) for value in task.expected
        )


async def run_langchain(task: Task, options: dict[str, Any]) -> Run:
    agent = create_agent(
        ChatSTBoN(**options),
        tools=task.unneeded + task.needed,
        response_format=ToolStrategy(task.answer_type) if task.answer_type else None,
    )
    state = await agent.ainvoke(
        {"messages": [{"role": "user", "content": task.question}]},
        {"recursion_limit": 2 * MAX_TURNS},
    )
    turns = [message for message in state["messages"] if isinstance(message, AIMessage)]
    called = [call["name"] for turn in turns for call in turn.tool_calls]
    answer = str(state["structured_response"]) if task.answer_type else turns[-1].text
    return Run(answer, called, [turn.response_metadata["usage"] for turn in turns])


async def run_llama_index(task: Task, options: dict[str, Any]) -> Run:
    agent = FunctionAgent(llm=STBoNLLM(**options), tools=[*task.unneeded, *task.needed])
    run = agent.run(task.question, max_iterations=MAX_TURNS)
    turns = [event async for event in run.stream_events() if isinstance(event, AgentOutput)]
    called = [call.tool_name for turn in turns for call in turn.tool_calls]
    return Run(str(await run), called, [turn.raw["usage"] for turn in turns if turn.raw])


AGENTS = {"create_agent": run_langchain, "FunctionAgent": run_llama_index}


async def measure(name: str, tasks: list[Task], options: dict[str, Any]) -> None:
    start = time.perf_counter()
    calls = [partial(AGENTS[name], task, options) for task in tasks]
    runs = await run_together(calls, return_exceptions=True, progress=True)
    passes: dict[str, list[bool]] = defaultdict(list)
    for task, run in zip(tasks, runs, strict=True):
        passed = isinstance(run, Run) and run.passes(task)
        passes[task.label].append(passed)
        outcome = f"{run.called} {run.answer!r}" if isinstance(run, Run) else repr(run)
        print(f"{'pass' if passed else 'FAIL'}  {task.question}\n      {outcome:.300}")
    later = [usage for run in runs if isinstance(run, Run) for usage in run.usages[1:]]
    print(f"\n{name}, {options['model_id']}, {time.perf_counter() - start:.0f} s")
    for label, results in passes.items():
        print(f"  {label}: {sum(results)} of {len(results)}")
    print(
        f"  prompt tokens of later turns from the cache: {sum(u['cached_tokens'] for u in later)}"
        f" of {sum(u['prompt_tokens'] for u in later)}\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--agent", choices=AGENTS, help="by default, both")
    parser.add_argument("--tasks", type=int, help="only the first N of each kind")
    parser.add_argument("--chained", action="store_true", help="12 tasks and 8 chains of tools")
    parser.add_argument("--no-thinking", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-tokens", type=int, default=160)
    args = parser.parse_args()
    options = {"model_id": args.model, "seed": args.seed, "max_tokens": args.max_tokens}
    if args.no_thinking:
        options["template_options"] = {"enable_thinking": False}
    for name in [args.agent] if args.agent else AGENTS:
        groups = [CHAINS + TASKS[:12] if args.chained else TASKS, GREETINGS]
        groups += [STRUCTURED] if name == "create_agent" else []
        tasks = [task for group in groups for task in group[: args.tasks]]
        # Closing the engine empties its cache, so one agent gains nothing from the other.
        with ChatSTBoN(**options).get_engine():
            asyncio.run(measure(name, tasks, options))


if __name__ == "__main__":
    main()
