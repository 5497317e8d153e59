"""When a worker leaves a checkpoint of itself, and what it does if it can't."""

from __future__ import annotations

import math
from collections.abc import Callable

from isolate._protocol.failures import error_of
from isolate._protocol.messages import EncodedSpec
from isolate._protocol.supervisor_messages import KeepCheckpoint, NoRoom, Pause, WantsCheckpoint
from isolate.errors import IsolateError, SpecError

from ..forking.blockers import Blocker
from ..forking.pausing import Image, Unsaved
from ..interpreter import notices
from ..process import Message, Process
from ..running.executor import Executor

_REPLAY_SECONDS = 0.4  # one is made, unasked, once a replay would take this long
_LONGEST_WAIT = 64  # times the usual, after refusals
PAUSE_TIMEOUT = 300.0


class Checkpoints:
    def __init__(
        self,
        process: Process,
        executor: Executor,
        spec: EncodedSpec,
        image: Callable[[bool], Image],
        pause: Callable[[Image, Message], None],
        *,
        replayable: bool,
    ) -> None:
        """`image` and `pause` are the two halves of pausing this worker."""
        self._process = process
        self._executor = executor
        self._target = spec.target
        self._image, self._pause = image, pause
        unasked = replayable and spec.checkpoint is None
        #: What each call counts for. If 0, that is its time in seconds.
        self.per_call = 0 if unasked else 1
        self.due_in = self._interval = _REPLAY_SECONDS if unasked else spec.checkpoint or math.inf
        self._latest: int | None = None  # how many calls it has
        self._refusals = 0  # in a row

    def make(self) -> IsolateError | None:
        """Make one now, or return the reason why not. One that the spec has asked for is missed aloud."""
        process, earlier, self.due_in = self._process, self._latest, self._interval
        process.clear_deadline()
        process.set_deadline(PAUSE_TIMEOUT)
        try:
            # Looking is quick, but waiting for threads and collecting garbage aren't, so do those ever less often.
            image = self._image(not self._refusals & (self._refusals - 1))
            self._latest = self._executor.seq  # as the paused process is to know it too
            self._pause(image, self._ask_supervisor())
        except (Blocker, IsolateError) as refusal:
            self._latest, self._refusals = earlier, self._refusals + 1
            if isinstance(refusal, Unsaved) or not self.per_call:
                self.due_in *= min(2 ** min(self._refusals, 10), _LONGEST_WAIT)
            text = f"{self._target} can't have a checkpoint: it {refusal}, which a fork can't copy."
            # If a cleaner has taken its folder, the spec isn't to blame, and another worker may do better.
            kind = IsolateError if isinstance(refusal, Unsaved) and refusal.has_gone else SpecError
            error = refusal if isinstance(refusal, IsolateError) else kind(text)
            if self.per_call:
                notices.pending().no_checkpoint = str(error)
            if self.per_call and self._refusals == 1:
                notices.pending().advice.append(f"No checkpoint was made. {error}")
            return error
        self._refusals = 0
        self.announce()
        return None

    def announce(self) -> None:
        """Tell the client if there is one at this very call."""
        if self._latest == self._executor.seq:
            notices.pending().checkpoint = True

    def drop_earlier(self) -> None:
        """Until the client has the answer that it was made at, a recovery still needs the one before."""
        self._process.tell(KeepCheckpoint(self._latest))

    def start_again(self, *, has_one: bool = False) -> None:
        """At a renewal, or in a process that has been woken."""
        if not has_one and self._latest is not None:
            self._latest = None
            self.drop_earlier()
        self.due_in, self._refusals = self._interval, 0

    def after_replay(self, seconds: float) -> None:
        """Count what the next recovery would have to replay again."""
        self.due_in -= 0 if self.per_call else seconds

    @property
    def is_current(self) -> bool:
        return self._latest == self._executor.seq

    def _ask_supervisor(self) -> Message:
        message = self._process.ask(
            WantsCheckpoint(), lambda each: isinstance(each, NoRoom) or (isinstance(each, Pause) and each.checkpoint)
        )
        if isinstance(message.content, NoRoom):
            raise error_of(message.content.failure)
        return message
