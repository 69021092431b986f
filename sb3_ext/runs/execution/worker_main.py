"""The program of a worker process. It ends when its standard input does, so it cannot outlive a killed driver."""

import _thread
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any

from sb3_ext.runs.execution.processes import send
from sb3_ext.runs.execution.workers import DONE, serve

SECONDS_TO_STOP = 60  # for a run to write its checkpoint


class _Line:
    """Takes over standard input and output. What the user's code prints goes to standard error."""

    def __init__(self) -> None:
        incoming, self._outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._messages: SimpleQueue[bytes | None] = SimpleQueue()
        threading.Thread(target=self._listen, args=[incoming], daemon=True).start()

    def _listen(self, incoming: IO[bytes]) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self._messages.put(pickle.load(incoming))
        _thread.interrupt_main(signal.SIGTERM)
        self._messages.put(None)
        time.sleep(SECONDS_TO_STOP)
        os._exit(1)

    def receive(self) -> Any:
        while True:
            with suppress(Empty):  # a signal that another thread took is noticed between the waits
                if (message := self._messages.get(timeout=1)) is None:
                    self._messages.put(None)
                    raise KeyboardInterrupt
                return pickle.loads(message)

    def exchange(self, message: Any) -> Any:
        with suppress(BrokenPipeError):
            send(self._outgoing, message)
        return self.receive()

    def serve_forever(self) -> None:
        message = self.receive()
        while True:
            message = self.exchange((DONE, serve(message, self.exchange)))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _Line().serve_forever()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
