"""Agents, their environments and their tools. Nothing here knows of training."""

from headrace.agents.chat_agents import ModelAgent, ToolAgent
from headrace.agents.environments import TaskEnvironment, ToolEnvironment
from headrace.agents.episode import run_episode
from headrace.agents.protocols import Agent, Environment, Outcome
from headrace.agents.tools import ToolError
from headrace.agents.user_code import inline

__all__ = [
    "Agent",
    "Environment",
    "ModelAgent",
    "Outcome",
    "TaskEnvironment",
    "ToolAgent",
    "ToolEnvironment",
    "ToolError",
    "inline",
    "run_episode",
]
