"""R-learning and its periodic checks as release 0.1.0 ran them, on a snapshot of format 1.

That release averaged rho and the TD error over blocks of steps, where later releases average them
step by step. Both averages feed back into the values, so no later learner can replay its log.
"""

import math
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import numpy as np

from rhostream.storage.migrations.v1_to_v2.decoding import (
    NO_ACTION,
    TERMINATED,
    PlainMap,
    Step,
    read_steps,
)
from rhostream.storage.migrations.v1_to_v2.ledger import StreamUpdate

DEFAULT_STEP_SIZE = {"scale": 10, "power": 1, "offset": 9, "min": 0.01}
DEFAULT_RHO_STEP_SIZE = 0.01
UNTRIED_SCORE = -math.inf
WARM_UP_STEPS = 20
RECENT_STEPS = 1000  # the averaging window for the duration and the TD error
RHO_MEMORY_STEPS = 50_000
MAX_EARLY_VISITS = 64
MAX_EARLY_STEPS = 8192
RARE_VISIT_FRACTION = 0.05
CHECK_STEPS = 1000
MARK_STEPS = 500
MAX_MARKS = 21
MAX_RHO_SAMPLES = 50
# Limits on the TD error divided by the largest reward that one step can earn.
MAX_CHECKPOINT_ERROR_RATIO = 1e2
MAX_ERROR_RATIO = 1e6
MAX_ERROR_PLUS_RHO = 1e100


def _evaluate_schedule(schedule: Any, visits: int, time: int) -> float:
    if not isinstance(schedule, dict):
        return float(schedule)
    if "power" in schedule:
        rate = schedule.get("scale", 1) * (schedule.get("offset", 0) + visits) ** -schedule["power"]
        return float(min(max(rate, schedule.get("min", 0)), 1))
    remaining = max(0.0, 1 - (time - 1) / schedule["steps"])
    return float(schedule["end"] + (schedule["start"] - schedule["end"]) * remaining)


class RLearningReplay:
    """Changes the learner, tally, watchdog and rho samples of `snapshot` in place."""

    def __init__(self, snapshot: PlainMap) -> None:
        settings = {key: value for key, value in snapshot["settings"].items() if value is not None}
        self._agent: PlainMap = snapshot["agent"]
        self._step_size = settings.get("step_size", DEFAULT_STEP_SIZE)
        self._rho_step_size = settings.get("rho_step_size", DEFAULT_RHO_STEP_SIZE)
        self._has_initial_value = "initial_value" in settings
        self._is_textbook = self._has_initial_value and not isinstance(self._step_size, dict)
        self._uses_averaging = settings.get("averaging", not self._is_textbook)
        self._corrects_rare_actions = not (self._has_initial_value or "step_size" in settings)
        self._is_frozen = settings.get("mode") == "frozen"
        self._agent["tally"]["actions"] = list(self._agent["tally"]["actions"])
        self._load_learner(self._agent["learner"])

    def _load_learner(self, learner: PlainMap) -> None:
        learner["thin"]["fresh"] = read_steps(learner["thin"]["fresh"])
        self._learner = self._agent["learner"] = learner

    def apply_updates(self, updates: Iterable[StreamUpdate]) -> None:
        for update in updates:
            if update.breaks_stream:
                self._learner["linker"]["held"].pop(update.source, None)
            for step in update.steps:
                self._count_step(step)
                if self._is_frozen:
                    continue
                if not self._agent["watchdog"]["stopped"]:
                    self._learn_step(update.source, step)
                if self._agent["tally"]["count"] % CHECK_STEPS == 0:
                    self._run_check()

    def _count_step(self, step: Step) -> None:
        tally = self._agent["tally"]
        tally["count"] += 1
        tally["actions"][step.action] += 1
        tally["reward"] += step.reward
        tally["time"] += step.duration
        if tally["count"] % MARK_STEPS == 0:
            mark = tally["reward"], tally["time"], tuple(tally["actions"])
            tally["marks"] = [*tally["marks"], mark][-MAX_MARKS:]

    def _learn_step(self, source: str, step: Step) -> None:
        """Learn `step`. A terminal step waits for its source's next, whose state it leads to."""
        terminal_steps = self._learner["linker"]["held"]
        if previous := terminal_steps.pop(source, None):
            self._update_value(Step(*previous)._replace(next_state=step.state, next_allowed=None))
        if step.flags & TERMINATED:
            terminal_steps[source] = step
        else:
            self._update_value(step)
        self._update_averages()
        error_plus_rho = self._learner["td_error"] + abs(self._learner["gain"]["iterate"])
        if not error_plus_rho < MAX_ERROR_PLUS_RHO:
            self._roll_back()
            return
        watchdog = self._agent["watchdog"]
        watchdog["largest"] = max(watchdog["largest"], abs(step.reward))
        watchdog["shortest"] = min(watchdog["shortest"], step.duration)
        watchdog["longest"] = max(watchdog["longest"], step.duration)

    def _update_value(self, step: Step) -> None:
        learner = self._learner
        scores = learner["score"]  # Q minus the uncertainty penalty
        rho = learner["gain"]
        pair = step.state, step.action
        time = rho["updates"] = rho["updates"] + 1
        rho["duration"] += (step.duration - rho["duration"]) / min(time, RECENT_STEPS)
        is_warming_up = time == 1 or (time <= WARM_UP_STEPS and step.duration != rho["duration"])
        if is_warming_up and not self._has_initial_value:
            excess_reward = step.reward - rho["iterate"] * step.duration
            rho["iterate"] += excess_reward / (time * rho["duration"])
        visits = learner["visits"][pair] = learner["visits"].item(pair) + 1
        if self._corrects_rare_actions and visits <= MAX_EARLY_VISITS:
            learner["thin"]["fresh"].append(step._replace(next_action=NO_ACTION, flags=0))

        reward = step.reward - learner["thin"]["doubt"].item(pair)
        target = reward - rho["iterate"] * step.duration + self._get_next_value(scores, step)
        score = scores.item(pair)
        step_size = _evaluate_schedule(self._step_size, visits, time)
        if score == UNTRIED_SCORE:
            score = 0.0
            step_size = 1.0
        error = target - score
        score = scores[pair] = score + step_size * error
        if score == max(scores[step.state].tolist()):
            rho_step_size = _evaluate_schedule(self._rho_step_size, time, time)
            if not self._is_textbook:
                rho_step_size /= max(rho["duration"], rho_step_size * step.duration)
            rho["iterate"] += rho_step_size * (target - score)
        rho_sum, error_sum = learner["sums"]
        learner["sums"] = rho_sum + rho["iterate"], error_sum + abs(error)

    @staticmethod
    def _get_next_value(scores: Any, step: Step) -> float:
        row: list[float] = scores[step.next_state].tolist()
        best = max([row[action] for action in step.next_allowed] if step.next_allowed else row)
        return 0.0 if best == UNTRIED_SCORE else best

    def _update_averages(self) -> None:
        """Compute both averages from their values at the last check and the sums since."""
        learner = self._learner
        time = learner["gain"]["updates"]
        start_time, start_rho, start_error = learner["before"]
        rho_sum, error_sum = learner["sums"]
        if step_count := time - start_time:
            rho_weight = max(
                4 * step_count / (time + 3 * step_count), step_count / RHO_MEMORY_STEPS
            )
            learner["gain"]["average"] = start_rho + rho_weight * (rho_sum / step_count - start_rho)
            error_weight = min(1, step_count / min(time, RECENT_STEPS))
            mean_error = error_sum / step_count
            learner["td_error"] = start_error + error_weight * (mean_error - start_error)

    def _run_check(self) -> None:
        watchdog = self._agent["watchdog"]
        check_count = self._agent["tally"]["count"] // CHECK_STEPS
        review_period = (1 + self._learner["score"].size // 2000) * (1 if check_count < 200 else 8)
        is_full_review = check_count % review_period == 0
        if not watchdog["stopped"]:
            step_scale = watchdog["largest"] * watchdog["longest"] / watchdog["shortest"]
            td_error = self._learner["td_error"]
            if td_error > MAX_ERROR_RATIO * step_scale:
                self._roll_back()
            elif td_error <= MAX_CHECKPOINT_ERROR_RATIO * step_scale and is_full_review:
                watchdog["sound"] = deepcopy(self._learner | {"linker": {"held": {}}})
                watchdog["sound_scale"] = [watchdog[k] for k in ("largest", "shortest", "longest")]
        learner = self._learner
        rho = learner["gain"]
        if not watchdog["stopped"]:
            learner["sums"] = 0.0, 0.0
            learner["before"] = rho["updates"], rho["average"], learner["td_error"]
            if is_full_review and self._corrects_rare_actions:
                self._correct_rare_actions()
        if rho["updates"]:
            settling = self._agent["settling"]
            settling["taken"] += 1
            samples = [*settling["samples"], rho["average" if self._uses_averaging else "iterate"]]
            settling["samples"] = samples[-min(MAX_RHO_SAMPLES, (settling["taken"] + 1) // 2) :]

    def _roll_back(self) -> None:
        watchdog = self._agent["watchdog"]
        watchdog["stopped"] = True
        watchdog["largest"], watchdog["shortest"], watchdog["longest"] = watchdog["sound_scale"]
        self._load_learner(deepcopy(watchdog["sound"]))

    def _correct_rare_actions(self) -> None:
        """Renew the uncertainty penalty, and move rarely visited pairs halfway to their targets."""
        learner = self._learner
        correction = learner["thin"]
        values = learner["score"] + correction["doubt"]
        visits = np.maximum(learner["visits"], 1)
        rare_below = np.maximum(RARE_VISIT_FRACTION * visits.max(axis=1, keepdims=True), 1)
        noise = 2 * learner["td_error"] * np.sqrt(np.maximum(0.01, 10 / (9 + visits)))
        penalty = correction["doubt"] = noise * np.maximum(0, 1 - visits / rare_below)

        steps = [*read_steps(correction["memory"]), *correction["fresh"]][-MAX_EARLY_STEPS:]
        steps = [step for step in steps if visits[step.state, step.action] <= MAX_EARLY_VISITS]
        correction["memory"] = steps
        correction["fresh"] = []
        scores = values - penalty
        targets: dict[tuple[int, int], list[float]] = {}
        for step in steps:
            excess_reward = step.reward - learner["gain"]["average"] * step.duration
            target = excess_reward + self._get_next_value(scores, step)
            targets.setdefault((step.state, step.action), []).append(target)
        for pair, pair_targets in targets.items():
            values[pair] += (sum(pair_targets) / len(pair_targets) - values[pair]) / 2
        learner["score"] = values - penalty
