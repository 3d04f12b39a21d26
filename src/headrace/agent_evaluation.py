"""Scoring a language model on its held-out tasks, with the collector's own sampler."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from headrace import chat_wire
from headrace.agent_config import AgentConfig
from headrace.agents.world import World, open_world
from headrace.chat import Ending, Message, Reply, ToolSchema
from headrace.codec import Arrays
from headrace.errors import HeadraceError, InputError
from headrace.services.collector.conversation import Conversation
from headrace.services.collector.sampler import Party, Sampler
from headrace.v1.play_pb2 import Episode
from headrace.waiting import first, together

_EPISODES = 200


def play_held_out(config: AgentConfig, trained: Arrays | None, episodes: int | None, seed: int) -> list[Episode]:
    """One episode of each task, with the most likely tokens. Without `trained`, the model is as it was at the start."""

    async def main() -> list[Episode]:
        async with open_world(config.model_copy(update={"seed": seed}), training=False) as world:
            await world.task(0, True)
            count = min(episodes or _EPISODES, world.held_out_count or episodes or _EPISODES)
            small = config.sampler.model_copy(update={"batch": min(config.sampler.batch, count)})
            sampler = await asyncio.to_thread(Sampler, config.model_copy(update={"sampler": small}))
            policy = sampler.policy(0, sampler.model.first_trained(config.seed) if trained is None else trained)
            parties = [Party(number, policy) for number in range(count)]
            return list(await first(sampler.run(), _play(world, sampler, parties)))

    if asyncio._get_running_loop():  # as in a notebook
        with ThreadPoolExecutor(1) as thread:
            played = thread.submit(asyncio.run, main()).result()
    else:
        played = asyncio.run(main())  # on this thread, Ctrl-C can reach it
    if all(episode.cause for episode in played):
        raise HeadraceError(f"no episode could be scored: {Counter(e.cause for e in played).most_common(1)[0][0]}")
    return played


async def _play(world: World, sampler: Sampler, parties: list[Party]) -> list[Episode]:
    played, left = [], iter(parties)

    async def slot() -> None:
        for party in left:
            conversation = Conversation(world.config, sampler, party, 0)

            async def ask(messages: list[Message], tools: list[ToolSchema]) -> Reply:
                return await conversation.reply(chat_wire.write_turn(messages, tools))  # noqa: B023

            try:
                ending = await world.play(await world.task(party.number, True), ask)
            except InputError as error:
                ending = Ending("failed", cause=str(error))
            played.append(conversation.record(conversation.close(ending)))
            sampler.forget(party.prompt)

    await together(*(slot() for _ in range(world.config.env.count or world.config.sampler.batch)))
    return played
