"""openpi's protocol, msgpack over a WebSocket: its messages, and a server of it as a base policy."""

import os
from contextlib import ExitStack
from typing import Any

import msgpack
import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from headrace import rpc
from headrace.errors import InputError, one_line

_ANSWER_SECONDS = 60.0  # a server compiles on its first call


def pack(message: Any) -> bytes:
    def array(value: Any) -> dict[bytes, Any]:
        return {b"__ndarray__": True, b"data": value.tobytes(), b"dtype": value.dtype.str, b"shape": value.shape}

    data: bytes = msgpack.packb(message, default=array)
    return data


def unpack(data: bytes | str) -> dict[str, Any]:
    def array(fields: dict[Any, Any]) -> Any:
        if b"__ndarray__" not in fields and b"__npgeneric__" not in fields:
            return fields
        if (dtype := np.dtype(fields[b"dtype"])).kind not in "biufUS":
            raise ValueError(f"an array of {dtype}")
        if b"__npgeneric__" in fields:
            return dtype.type(fields[b"data"])
        return np.frombuffer(fields[b"data"], dtype).reshape(fields[b"shape"])

    try:
        message = msgpack.unpackb(data, object_hook=array)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise InputError(f"the message is not openpi's msgpack: {one_line(error)}") from None
    if not isinstance(message, dict):
        raise InputError("the message must be a map")
    return message


class RemotePolicy:
    """Connects when first called, and again after any failure. `OPENPI_API_KEY` is its key, if it needs one."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._socket: ClientConnection | None = None
        self._open = ExitStack()

    def __call__(self, observation: dict[str, Any]) -> dict[str, Any]:
        try:
            socket = self._socket or self._connect()
            self._socket = None  # unless this call ends well, since its reply could be taken for the next one's
            socket.send(pack({k: v for k, v in observation.items() if k != "committed" or self._takes_committed}))
            if isinstance(reply := socket.recv(_ANSWER_SECONDS), str):
                raise rpc.unavailable(f"{self._address} answered: {' '.join(reply.split())[-400:]}")
        except (OSError, WebSocketException) as error:
            raise rpc.unavailable(f"{self._address} does not answer: {one_line(error)}") from None
        self._socket = socket
        return unpack(reply)

    def _connect(self) -> ClientConnection:
        key = rpc.secret(os.environ.get("OPENPI_API_KEY"), "OPENPI_API_KEY")
        headers = {"Authorization": f"Api-Key {key}"} if key else {}
        options: dict[str, Any] = {"compression": None, "max_size": rpc.OUTSIDE_MESSAGE_BYTES, "proxy": None}
        self._open.close()
        socket: ClientConnection = self._open.enter_context(
            connect(self._address, additional_headers=headers, **options)
        )
        self._takes_committed = unpack(socket.recv(_ANSWER_SECONDS)).get("takes_committed") is True
        return socket
