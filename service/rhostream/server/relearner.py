"""Relearning of an agent's history in another thread, while the agent keeps running."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from functools import partial

from rhostream.core.relearning import RelearningJob, validate_relearning
from rhostream.core.state import AgentState
from rhostream.server.context import WorkerContext
from rhostream.server.pipeline import CommitPipeline
from rhostream.settings.agents import AgentSettings
from rhostream.storage import backups
from rhostream.storage.recovery import read_entries, read_history_entries
from rhostream_agents.learner import PlanType

logger = logging.getLogger(__name__)

TIME_SLICE_SECONDS = 0.1
# The backlog that may be relearned at the end, with the pipeline locked.
MAX_FINAL_ROWS = 20_000
MAX_FINAL_ENTRIES = 1000


class SupersededError(Exception):
    """The settings changed again during relearning."""


class Relearner:
    """One attempt to relearn. It saves a backup of the state that it replaces."""

    def __init__(self, pipeline: CommitPipeline, context: WorkerContext) -> None:
        self.progress = 0.0
        self._state = pipeline.processor.state
        self._agent_name = self._state.settings.name
        self._lock = pipeline.lock
        self._log = pipeline.log
        self._store = context.committer.store
        self._backup_directory = context.backup_directory

    async def check_settings(self, settings: AgentSettings) -> None:
        """Raise unless the history carries what was learned over to `settings`."""
        with self._log.suspend_trimming():
            history = self._state.history.create_snapshot()
            entries = partial(read_history_entries, self._store, self._agent_name, history)
            await asyncio.to_thread(
                validate_relearning, self._state.settings, history, settings, entries
            )

    @asynccontextmanager
    async def relearn_history(
        self, settings: AgentSettings, is_superseded: Callable[[], bool]
    ) -> AsyncIterator[AgentState]:
        """Yield the new state with the pipeline locked, so that it misses no commit."""
        with self._log.suspend_trimming():
            async with self._lock:  # a snapshot may be in progress
                history = self._state.history.create_snapshot()
            await self.check_settings(settings)
            row_count = history.row_count - history.first_row
            logger.info("%s: relearning %s transitions", self._agent_name, f"{row_count:,}")
            job = await asyncio.to_thread(RelearningJob, history, settings)
            # The plans must cover all of `history`, or they would depend on the time slices.
            await self._reduce_backlog(job, is_superseded, min_rows=history.row_count)
            for plan_type in PlanType:
                await asyncio.to_thread(job.agent.planning.update_plan, plan_type)
            await self._reduce_backlog(job, is_superseded)
            # Save the backup last, so that a failed or interrupted attempt leaves no file.
            backup_path = await asyncio.to_thread(
                backups.save_backup, self._store, self._agent_name, self._backup_directory
            )
            try:
                await self._reduce_backlog(job, is_superseded)
                state = await self._finish_job(job, is_superseded)
            except BaseException:
                backup_path.unlink(missing_ok=True)
                raise
        try:
            logger.info(
                "%s: its old learner is replaced; it is saved in %s", self._agent_name, backup_path
            )
            yield state
        finally:
            self._lock.release()

    async def _finish_job(
        self, job: RelearningJob, is_superseded: Callable[[], bool]
    ) -> AgentState:
        """Return the new state with the lock held. After an exception, the lock is not held."""
        await self._lock.acquire()
        try:
            while job.position < self._state.history.position:
                await self._run_time_slice(job)
            if is_superseded():
                raise SupersededError
            return job.build_state(self._state)
        except BaseException:
            self._lock.release()
            raise

    async def _reduce_backlog(
        self, job: RelearningJob, is_superseded: Callable[[], bool], min_rows: int = 0
    ) -> None:
        """Relearn at least the first `min_rows` rows, and then until the backlog is small."""
        history = self._state.history
        is_shrinking = True
        while not is_superseded():
            row_count = history.row_count - job.row_count
            entry_count = history.position - job.position
            is_small = row_count <= MAX_FINAL_ROWS and entry_count < MAX_FINAL_ENTRIES
            if is_shrinking and is_small and job.row_count >= min_rows:
                return
            # If transitions arrive faster than they are relearned, commits alternate with slices.
            async with nullcontext() if is_shrinking else self._lock:
                await self._run_time_slice(job)
            is_shrinking = (
                history.row_count - job.row_count < row_count or job.position == history.position
            )
            self.progress = (job.row_count - job.first_row) / max(
                1, history.row_count - job.first_row
            )
        raise SupersededError

    async def _run_time_slice(self, job: RelearningJob) -> None:
        def learn_entries(end_position: int) -> None:
            deadline = time.monotonic() + TIME_SLICE_SECONDS
            for entry in read_entries(self._store, self._agent_name, job.position, end_position):
                job.learn_entry(entry)
                if time.monotonic() > deadline:
                    return

        await asyncio.to_thread(learn_entries, self._state.history.position)
