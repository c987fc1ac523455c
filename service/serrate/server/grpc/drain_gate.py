"""Makes a quiet moment in which to stop.

When grpcio stops, it cancels the calls that have arrived but that Python has not taken yet. Under load, those are many.
"""

import asyncio

QUIET_SECONDS, MAX_SECONDS = 0.05, 0.3


class DrainGate:
    """Holds new calls back. So the event loop catches up, and a caller who awaits an answer sends no more."""

    def __init__(self) -> None:
        self._over, self._held = asyncio.Event(), 0

    async def hold(self) -> None:
        self._held += 1
        await self._over.wait()

    async def wait(self) -> None:
        """Returns once no more calls come, or the held ones have waited long enough. They then go on."""
        for _ in range(round(MAX_SECONDS / QUIET_SECONDS)):
            before = self._held
            await asyncio.sleep(QUIET_SECONDS)
            if self._held == before:
                break
        asyncio.get_running_loop().call_later(QUIET_SECONDS, self._over.set)  # by then, callers know of the stop
