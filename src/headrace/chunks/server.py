"""`headrace deploy`: a trained real-time policy, served with no learner, to our client and to openpi's."""

import asyncio
import logging
from contextlib import AsyncExitStack, suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import grpc
import numpy as np
from websockets.asyncio import server as websockets
from websockets.exceptions import ConnectionClosed

from headrace import rpc, serving
from headrace.chunks import openpi
from headrace.chunks.policy import ChunkPolicy, greeted, rules
from headrace.chunks.turns import Turns
from headrace.codec import Array
from headrace.errors import HeadraceError, InputError
from headrace.serving import Context, until_draining
from headrace.spaces import finite
from headrace.v1 import robot_pb2 as pb
from headrace.v1 import robot_pb2_grpc

log = logging.getLogger(__name__)


class Deployment(robot_pb2_grpc.RobotServiceServicer):
    def __init__(self, policy: ChunkPolicy, weights: Any, token: str | None, draining: asyncio.Event) -> None:
        self._policy, self._weights, self._token, self._draining = policy, weights, token, draining
        self._turns = Turns(policy.config.timing)

    async def Attend(self, request: pb.AttendRequest, context: Context) -> None:  # type: ignore[override]
        async with serving.statuses(context):
            serving.authenticate(context, self._token)
            self._policy.shapes.require_robot(greeted(self._policy.config, request))
            await context.write(rules(self._policy.config, stores=False))
            await until_draining(self._draining)

    async def Decide(self, request: pb.DecideRequest, context: Context) -> pb.DecideResponse:
        async with serving.statuses(context):
            serving.authenticate(context, self._token)
            return await self._turns.decide(
                request.episode, partial(self._policy.decide, self._weights, 0, request, False)
            )

    async def Store(self, requests: Any, context: Context) -> pb.StoreResponse:
        async with serving.statuses(context):
            raise rpc.StatusError(grpc.StatusCode.FAILED_PRECONDITION, "a deployed policy stores nothing")

    def admit(self, socket: websockets.ServerConnection, request: Any) -> Any:
        if request.path == "/healthz":
            return socket.respond(HTTPStatus.OK, "OK\n")
        if not serving.authorised(self._token, ", ".join(request.headers.get_all("Authorization")), "Api-Key"):
            return socket.respond(HTTPStatus.UNAUTHORIZED, "give the server's HEADRACE_TOKEN as the API key\n")
        return None

    async def converse(self, socket: websockets.ServerConnection) -> None:
        """One openpi client. An error is sent as text, and ends the connection."""
        timing, last = self._policy.config.timing, None
        with suppress(ConnectionClosed):
            await socket.send(
                openpi.pack({"takes_committed": True, "window": timing.window, "rate_hz": timing.rate_hz})
            )
            try:
                async for message in socket:
                    actions, last = await self._turns.run(self._answer, openpi.unpack(message), last)
                    await socket.send(openpi.pack({"actions": actions.astype(np.float32)}))
            except HeadraceError as error:
                await socket.send(str(error))

    def _answer(self, message: dict[str, Any], last: Array | None) -> tuple[Array, Array]:
        """A chunk, and its residual.

        A client that sends no `committed` runs each chunk from its first slot. So those slots are the base's, plus the
        residual that the last chunk had for them: a client that asks every n frames then follows the trained timeline.
        """
        policy, residual = self._policy, self._policy.residual
        observation, committed = policy.shapes.checked(message), None
        if "committed" in message:
            committed = np.asarray(message["committed"])
            if committed.shape != (shape := (residual.n, policy.shapes.width)) or committed.dtype.kind not in "iuf":
                raise InputError(f"committed must be numbers of shape {shape}")
            committed = finite(committed, "committed")
        proposal = policy.propose(observation, committed)
        if committed is None:
            committed = proposal.chunk[: residual.n].copy()
            committed[:, residual.free] += 0 if last is None else residual.bound * last
        correction = policy.correct(self._weights, observation, proposal, committed)
        chunk = np.concatenate([committed, residual.apply(proposal.chunk, correction)[residual.n :]])
        return chunk[np.isfinite(chunk).all(1).cumprod(dtype=bool)], correction


async def serve(
    draining: asyncio.Event, *, policy: ChunkPolicy, weights: Any, listen: str, websocket: str | None, token: str | None
) -> None:
    """Until `draining` is set."""
    for address in filter(None, [listen, websocket]):
        serving.require_token(address, token, "a policy")
    deployment = Deployment(policy, weights, token, draining)
    add = partial(robot_pb2_grpc.add_RobotServiceServicer_to_server, deployment)
    async with AsyncExitStack() as stack:
        if websocket:
            host, _, port = websocket.rpartition(":")
            options: dict[str, Any] = {"compression": None, "max_size": rpc.OUTSIDE_MESSAGE_BYTES}
            options |= {"process_request": deployment.admit, "origins": [None]}  # a web page has an origin
            try:
                await stack.enter_async_context(
                    websockets.serve(deployment.converse, host.strip("[]"), int(port), **options)
                )
            except (OSError, ValueError, OverflowError):
                raise InputError(f"cannot listen on {websocket}: it is in use, or is not HOST:PORT") from None
            log.info("serving openpi's protocol on ws://%s", websocket)
        async with serving.listening(listen, {"RobotService": add}, rpc.OUTSIDE_MESSAGE_BYTES):
            await draining.wait()
