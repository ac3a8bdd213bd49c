"""Application of new settings to a running agent."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from rhostream.core.relearning import apply_settings, get_interim_settings, needs_relearning
from rhostream.core.state import AgentState
from rhostream.errors import RhostreamError
from rhostream.server.context import WorkerContext
from rhostream.server.pipeline import CommitPipeline
from rhostream.server.relearner import Relearner, SupersededError
from rhostream.server.startup import compile_kernels
from rhostream.settings.agents import AgentSettings

logger = logging.getLogger(__name__)


class Reconfigurer:
    """Brings an agent to its target settings. It calls `replace_state` with the pipeline locked."""

    def __init__(
        self,
        target_settings: AgentSettings,
        pipeline: CommitPipeline,
        context: WorkerContext,
        replace_state: Callable[[AgentState], Awaitable[None]],
    ) -> None:
        self.problem: str | None = None
        self._target_settings = target_settings
        self._pipeline = pipeline
        self._context = context
        self._replace_state = replace_state
        self._target_changed = asyncio.Event()
        self._target_applied = asyncio.Event()  # set before any relearning starts
        self._relearner: Relearner | None = None

    @property
    def progress(self) -> float | None:
        """The fraction of the history that has been relearned; None unless relearning."""
        return self._relearner.progress if self._relearner else None

    @property
    def _current_settings(self) -> AgentSettings:
        return self._pipeline.processor.state.settings

    async def check_settings(self, settings: AgentSettings) -> None:
        """Raise if what was learned cannot be carried over to `settings`."""
        if needs_relearning(self._current_settings, settings):
            await Relearner(self._pipeline, self._context).check_settings(settings)

    async def apply_settings(self, settings: AgentSettings) -> None:
        """Switch to `settings`. Any relearning continues in the background."""
        if self._relearner and repr(settings.values) == repr(self._target_settings.values):
            return  # already in progress
        self._target_settings = settings
        self._target_applied.clear()
        self._target_changed.set()
        await self._target_applied.wait()

    async def run(self) -> None:
        while True:
            self._target_changed.clear()
            self.problem = None
            target = self._target_settings
            if target.values != self._current_settings.values:
                await self._apply_immediate_changes(target)
            if needs_relearning(self._current_settings, target):
                self._relearner = Relearner(self._pipeline, self._context)
            if target is self._target_settings:
                self._target_applied.set()
            if self._relearner:
                await self._relearn_history(self._relearner, target)
            await self._target_changed.wait()

    async def _apply_immediate_changes(self, target: AgentSettings) -> None:
        interim_settings = await asyncio.to_thread(
            get_interim_settings, self._current_settings, target
        )
        await asyncio.to_thread(compile_kernels, target)
        if interim_settings.values != self._current_settings.values:
            async with self._pipeline.lock:
                state = apply_settings(self._pipeline.processor.state, interim_settings)
                await self._replace_state(state)

    async def _relearn_history(self, relearner: Relearner, target: AgentSettings) -> None:
        try:
            async with relearner.relearn_history(
                target, is_superseded=lambda: target is not self._target_settings
            ) as state:
                await self._replace_state(state)
            logger.info("%s: has relearned, and runs on its new settings", target.name)
        except SupersededError:
            pass
        except RhostreamError as error:
            self.problem = f"it cannot relearn, and keeps its old settings: {error}"
            logger.error("%s: %s", target.name, self.problem)
        self._relearner = None
