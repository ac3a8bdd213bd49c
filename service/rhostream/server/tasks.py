"""Helpers for asyncio tasks."""

import asyncio
from typing import Any


def get_task_error(task: asyncio.Task[Any]) -> BaseException | None:
    """Return the exception that ended `task`; of an exception group, the first leaf."""
    error = None if task.cancelled() else task.exception()
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


async def cancel_tasks(tasks: list[asyncio.Task[None]]) -> None:
    """Cancel `tasks`, and wait until they have ended."""
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)
