"""Shares this gateway's requests through Redis, a second at a time, so that any gateway can show all."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Sequence

from batchyard.broker.intake import Intake
from batchyard.errors import BrokerUnavailable
from batchyard.messages import Tally, Timing
from batchyard.policy import rates


class Tallier:
    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._by_model: dict[str, Tally] = defaultdict(Tally)

    def count(self, model: str, is_answered: bool, seconds: float, timings: Sequence[Timing]) -> None:
        if is_answered:
            rates.count_answer(self._by_model[model], seconds, timings)
        else:
            self._by_model[model].errors += 1

    async def run(self) -> None:
        while True:
            await asyncio.sleep(1)
            closed, self._by_model = self._by_model, defaultdict(Tally)
            with contextlib.suppress(
                BrokerUnavailable
            ):  # the other loops log it, and a late one would mislead
                if closed:
                    await self._intake.add_tallies(closed)

    async def recent(self) -> dict[str, list[rates.Second]]:
        """By model, from all gateways."""
        seconds = defaultdict(list)
        for age, by_model in await self._intake.tallies():
            for model, tally in by_model.items():
                seconds[model].append(rates.Second(age, tally))
        return seconds
