"""A robot's calls to a gateway. None of them ever makes the control loop wait."""

import threading
from collections.abc import Iterable
from itertools import chain
from typing import Any

import grpc

from headrace import rpc
from headrace.v1 import robot_pb2 as pb
from headrace.v1.robot_pb2_grpc import RobotServiceStub

_DECIDE_SECONDS = 5.0  # a late chunk is not issued, but what the base proposed is still worth recording


class Asked:
    """A `Pending` chunk."""

    def __init__(self, call: Any) -> None:
        self._call, self.done = call, call.done

    def result(self) -> pb.DecideResponse | None:
        return None if self._call.cancelled() or self._call.exception() else self._call.result()


class Link:
    """Stays attending until it is closed or the run ends, and comes back whenever the gateway does."""

    def __init__(
        self,
        address: str,
        metadata: list[tuple[str, str]],
        greeting: pb.AttendRequest,
        virtual: bool,
        patience: float | None,
    ) -> None:
        """On a `virtual` clock, a chunk may take `patience` seconds."""
        self._address, self._metadata, self._virtual = address, tuple(metadata), virtual
        self._patience, self._failing = patience, False
        self._attendance: Any = None
        # Two connections, or a chunk could queue behind an episode's images.
        options = [*rpc.CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
        self._channels = [grpc.insecure_channel(address, options) for _ in range(2)]
        self._quick, self._bulk = map(RobotServiceStub, self._channels)
        self._changed = threading.Condition()
        self._rules: pb.AttendResponse | None = None
        self._refusal: rpc.StatusError | None = None
        self._closed = False
        self.ended = False
        """The run is over."""
        self.trouble = ""
        """Why the latest chunk that failed did."""
        self._attending = threading.Thread(target=self._attend, args=[greeting], name="attend", daemon=True)
        self._attending.start()

    def rules(self) -> pb.AttendResponse | None:
        """Waits until the policy is ready. None if the run has ended, or the link is closed."""
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._rules or self._refusal or self.ended or self._closed, self._patience
            ):
                message = f"no gateway with a policy answered at {self._address} within {self._patience:g} s"
                raise rpc.StatusError(grpc.StatusCode.UNAVAILABLE, message)
            if self._refusal:
                raise self._refusal
            return None if self.ended or self._closed else self._rules

    def doubt(self) -> None:
        """Makes `rules` wait for a fresh answer, since a gateway that has gone silent still looks connected."""
        with self._changed:
            self._rules = None
            self._attendance.cancel()

    def ask(self, request: pb.DecideRequest) -> Asked:
        waits = self._virtual and not self._failing
        timeout = self._patience if waits else _DECIDE_SECONDS
        call = self._quick.Decide.future(request, timeout, self._metadata, wait_for_ready=waits)
        call.add_done_callback(self._note)
        return Asked(call)

    def store(self, pieces: Iterable[pb.Recording], paced: bool) -> None:
        """Raises `grpc.RpcError`."""
        requests = (pb.StoreRequest(piece=piece) for piece in pieces)
        self._bulk.Store(chain(requests, [pb.StoreRequest(paced=paced, last=True)]), metadata=self._metadata)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for channel in self._channels:
            channel.close()
        self._attending.join()

    def _note(self, call: Any) -> None:
        self._failing = call.code() != grpc.StatusCode.OK
        if self._failing:
            self.trouble = call.details()

    def _attend(self, greeting: pb.AttendRequest) -> None:
        while not (self._closed or self.ended or self._refusal):
            try:
                self._attendance = self._quick.Attend(greeting, metadata=self._metadata, wait_for_ready=True)
                for rules in self._attendance:
                    with self._changed:
                        self._rules = rules
                        self._changed.notify_all()
                self.ended = True
            except grpc.RpcError as error:
                if error.code() not in rpc.TRANSIENT:
                    self._refusal = rpc.StatusError(error.code(), error.details())
            except ValueError:  # how a channel says that it is closed
                return
            with self._changed:
                self._rules = None
                self._changed.notify_all()
                self._changed.wait(rpc.RETRY_SECONDS)
